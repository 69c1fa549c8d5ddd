"""A real vLLM verifies while `foredraft serve` drafts ahead. Run it where both are installed. Needs Linux.

    python benchmarks/vllm_plugin.py [--target MODEL] [--drafter CHECKPOINT_OR_MODEL]

In float32, with the service on loopback. Exits with 1 unless the answers equal vLLM's plain ones, with hits and
accepted tokens, also when the service is killed in the middle of them, and once it is back.
"""

import argparse
import os
import socket
import sys
import time
from collections.abc import Callable
from importlib.metadata import version
from random import Random
from typing import Any
from urllib.request import urlopen

from fleet import service
from packaging.version import Version
from prometheus_client.parser import text_string_to_metric_families
from tabulate import tabulate

from foredraft.inference.service.client import LONGEST_PAUSE

PRIVATE = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
# Few rows and short steps, so that requests join and leave, and prompts are read in chunks.
LIMITS = {"max_model_len": 256, "max_num_seqs": 4, "max_num_batched_tokens": 48, "kv_cache_memory_bytes": 2**28}
K = 4


def start_vllm(target: str, **arguments: Any) -> Any:
    from vllm import LLM

    common = {"dtype": "float32", "enforce_eager": True, "gpu_memory_utilization": 0.1, "disable_log_stats": False}
    return LLM(target, **common, **LIMITS, **arguments)


def plugin_arguments(address: str) -> dict[str, Any]:
    options = {"service": address, "service_timeout": 60}
    if Version(version("vllm")) >= Version("0.36"):
        method = {"method": "foredraft", "num_speculative_tokens": K, "speculator_options": options}
        return {"speculative_config": method, "enable_prefix_caching": False}
    proposer = "foredraft.inference.vllm_plugin.proposer.Proposer"
    method = {"method": "custom_class", "model": proposer, "num_speculative_tokens": K}
    return {"speculative_config": method, "additional_config": {"foredraft": options}}


def answer(llm: Any, midway: Callable[[], object] = tuple) -> list[list[int]]:
    """Two of the prompts are equal. `midway` is called once the first answer is complete."""
    from vllm import SamplingParams

    random, engine = Random(0), llm.llm_engine
    vocabulary = range(5, min(llm.get_tokenizer().vocab_size, 1000))
    prompts = [random.choices(vocabulary, k=length) for length in (1, 9, 70, 20, 33)]
    for index, prompt in enumerate([prompts[1], *prompts]):
        settings = SamplingParams(temperature=0, max_tokens=20 + 7 * index, ignore_eos=True)
        engine.add_request(str(index), {"prompt_token_ids": prompt}, settings)
    answers: dict[str, list[int]] = {}
    while engine.has_unfinished_requests():
        for output in engine.step():
            if output.finished:
                answers[output.request_id] = list(output.outputs[0].token_ids)
                if len(answers) == 1:
                    midway()
    return [answers[name] for name in sorted(answers)]


def accepted_tokens(llm: Any) -> int:
    return sum(each.value for each in llm.get_metrics() if each.name == "vllm:spec_decode_num_accepted_tokens")


def rounds(metrics: str) -> dict[str, int]:
    with urlopen(f"http://{metrics}/metrics") as reply:
        families = text_string_to_metric_families(reply.read().decode())
    samples = [sample for family in families for sample in family.samples if sample.name == "foredraft_rounds_total"]
    return {sample.labels["outcome"]: int(sample.value) for sample in samples}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--drafter", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    arguments = parser.parse_args()
    os.environ.update(PRIVATE)

    plain = start_vllm(arguments.target)
    expected = answer(plain)
    plain.llm_engine.engine_core.shutdown()

    with socket.create_server(("127.0.0.1", 0)) as free:
        metrics = f"127.0.0.1:{free.getsockname()[1]}"
    keys = {"checkpoint": arguments.drafter, "target.name": arguments.target, "target.compile": False}
    keys |= {"decode.dtype": "float32", "serve.metrics": metrics}
    rows = []

    def check(name: str, midway: Callable[[], object] | None = None) -> None:
        before = accepted_tokens(llm)
        equal = answer(llm, midway or tuple) == expected
        counts = {} if midway else rounds(metrics)
        rows.append({"service": name, "equal": equal, "accepted tokens": accepted_tokens(llm) - before, **counts})

    with service(**keys) as (address, process):
        llm = start_vllm(arguments.target, **plugin_arguments(address))
        check("running")
        check("killed", midway=process.kill)
    with service(**keys, **{"serve.address": address}):
        time.sleep(LONGEST_PAUSE)
        check("back")
    llm.llm_engine.engine_core.shutdown()
    print(f"vLLM {version('vllm')}\n{tabulate(rows, 'keys')}")
    sys.exit(not all(row["equal"] and row["accepted tokens"] and row.get("hit", True) for row in rows))


if __name__ == "__main__":
    main()
