"""Do the real runtimes draft our tokens from our exports? Each runs in its own environment.

    python benchmarks/parity.py --vllm VENV/bin/python --speculators VENV/bin/python --trained runs/quickstart/drafter

Weights and norm gains are random, because a trained drafter gives the same tokens under many a mistake.
Exits with 1 if one draft token differs, or if the trained drafter's tokens a round differ by more than 2%.
"""

import argparse
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch

K = 3
LLAMA3 = {"rope_type": "llama3", "rope_theta": 12345.0, "factor": 8.0, "original_max_position_embeddings": 32}
LLAMA3 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
OLDER = {"norm_taps": False, "norm_before_fc": True, "norm_before_residual": True}
CASES: dict[str, tuple[str, dict[str, Any]]] = {
    "EAGLE-3": ("vllm", {}),
    "EAGLE-3, 2 layers, 4 taps, whole vocabulary": (
        "vllm",
        {"layers": 2, "taps": [0, 1, 5, 8], "vocabulary": None, "norm_output": False, "attention_bias": True},
    ),
    "EAGLE-3, own width, embedding and RoPE": (
        "vllm",
        {"hidden": 64, "heads": 2, "own_embedding": True, "rope": {"rope_type": "default", "rope_theta": 500.0}},
    ),
    "EAGLE-3, speculators": ("speculators", {}),
    "EAGLE-3, speculators, 2 Qwen3 layers, other norms": (
        "speculators",
        {"layers": 2, "taps": [1, 6], "mlp": 96, "qk_norm": True, **OLDER},
    ),
    "EAGLE-3, a window": ("vllm", {"layers": 1, "windows": [16]}),
    "EAGLE-3, the last state alone, MLP biases": ("vllm", {"use_aux_hidden_state": False, "mlp_bias": True}),
    "MTP": ("vllm", {"kind": "mtp", "vocabulary": None}),
    "Medusa": ("vllm", {"kind": "medusa", "layers": 2}),
}
SLIDING = {"sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"] * 4}
QWEN3_NEXT = {"linear_key_head_dim": 32, "linear_value_head_dim": 32, "linear_num_key_heads": 2}
QWEN3_NEXT |= {"linear_num_value_heads": 4, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
# On a CPU vLLM has linear attention only in bfloat16. The MTP module has none.
QWEN3_NEXT |= {"shared_expert_intermediate_size": 64, "layer_types": ["full_attention"] * 8}
GRANITE = {"embedding_multiplier": 12.0, "residual_multiplier": 0.5, "attention_multiplier": 0.1, "logits_scaling": 6.0}
GEMMA4 = SLIDING | {"global_head_dim": 64, "vocab_size_per_layer_input": 128, "hidden_size_per_layer_input": 16}
NATIVE_MTP = {"kind": "mtp", "vocabulary": None, "native": True, "blank_first": False}
# Beside other targets than Llama, in vLLM: the target's type, its config and the drafter's settings.
FAMILIES: dict[str, tuple[str, dict[str, Any], dict[str, Any]]] = {
    "EAGLE-3 for Gemma 3": ("gemma3_text", SLIDING | {"query_pre_attn_scalar": 32}, {}),
    "EAGLE-3 for Gemma 4": ("gemma4_text", GEMMA4, {}),
    "EAGLE-3 for Granite": ("granite", GRANITE, {}),
    "Qwen3-Next's MTP": ("qwen3_next", QWEN3_NEXT, NATIVE_MTP),
}
PROMPTS = (
    "Describe how a bicycle gear works.",
    "Write a short poem about rain.",
    "List five tips for saving money on groceries.",
    "What is recursion? Give an example in Python.",
)
Job = dict[str, Any]  # an export, and the answers and drafts that Foredraft gives with it
Drafts = list[list[list[int]]]  # by prompt and round


def in_vllm(job: Job) -> Drafts:
    from vllm import LLM, SamplingParams
    from vllm.v1.core.sched.scheduler import Scheduler

    drafts: Drafts = []
    update = Scheduler.update_draft_token_ids

    def note(scheduler: Any, proposed: Any) -> None:
        drafts[-1].extend(list(draft) for draft in proposed.draft_token_ids)
        update(scheduler, proposed)

    # The model and its options are those of the command that the export printed.
    model, *words = job["arguments"]
    options = {flag[2:].replace("-", "_"): text for flag, text in zip(words[::2], words[1::2], strict=True)}
    options |= {key: json.loads(text) for key, text in options.items() if text.startswith("{")}
    small = {"max_model_len": 256, "max_num_seqs": 2, "kv_cache_memory_bytes": 2**27, "gpu_memory_utilization": 0.1}
    plain = {"enforce_eager": True, "enable_prefix_caching": False, "async_scheduling": False}
    llm = LLM(model, dtype="float32", skip_tokenizer_init=True, **plain, **small, **options)
    Scheduler.update_draft_token_ids = note
    for answer in job["answers"]:
        drafts.append([])
        greedy = SamplingParams(temperature=0, max_tokens=len(answer["tokens"]), ignore_eos=True, detokenize=False)
        llm.generate({"prompt_token_ids": answer["prompt"]}, greedy, use_tqdm=False)
    Scheduler.update_draft_token_ids = update
    llm.llm_engine.engine_core.shutdown()
    return drafts


@torch.no_grad()
def in_speculators(job: Job) -> Drafts:
    """It only trains, on given tokens. Given our draft, each of its steps must predict the next token of that."""
    from speculators import SpeculatorModel, SpeculatorModelConfig
    from transformers import AutoModelForCausalLM

    config = SpeculatorModelConfig.from_pretrained(job["export"])
    config.transformer_layer_config._attn_implementation = "eager"
    model = SpeculatorModel.from_pretrained(job["export"], config=config).float()
    model.save_pretrained(job["export"] + "-saved")
    target = AutoModelForCausalLM.from_pretrained(job["target"], dtype=torch.float32)

    def steps(text: list[int], draft: list[int]) -> list[int]:
        tokens = torch.tensor([text + draft])
        states = target(tokens[:, :-1], output_hidden_states=True).hidden_states
        taps = torch.cat([states[tap] for tap in model.target_layer_ids], dim=-1)
        columns = model(taps, tokens[:, 1:], torch.zeros_like(tokens[:, 1:]), ttt_steps=K)
        return [int(step[0, len(text) - 2] + model.d2t[step[0, len(text) - 2]]) for step in columns]

    return [
        [
            steps(answer["prompt"] + answer["tokens"][:at], draft)
            for at, draft in zip(answer["at"], answer["drafts"], strict=True)
        ]
        for answer in job["answers"]
    ]


def make_target(folder: Path, kind: str, keys: dict[str, Any]) -> Any:
    from transformers import AutoConfig, AutoModelForCausalLM

    from foredraft.models.source import Source

    sizes = {"vocab_size": 128, "hidden_size": 128, "intermediate_size": 192, "num_hidden_layers": 8}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32, "max_position_embeddings": 256}
    config = AutoConfig.for_model(
        kind, **sizes, **keys, eos_token_id=None, tie_word_embeddings=kind.startswith("gemma")
    )
    randomize(AutoModelForCausalLM.from_config(config)).save_pretrained(folder)
    return Source(str(folder))


def randomize(model: Any) -> Any:
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.data.normal_(0, 0.5)
        elif parameter.ndim == 1:
            parameter.data.uniform_(0.5, 1.5)
        elif parameter.requires_grad:
            parameter.data.normal_(0, 1.5 * parameter.shape[-1] ** -0.5)
    return model


def make_drafter(target: Any, values: dict[str, Any], folder: Path) -> str:
    from foredraft.models.drafter import drafter_class, drafter_settings
    from foredraft.models.formats.checkpoint import save_drafter

    settings, whole = drafter_settings(**{"vocabulary": 64} | values), target.sizes.vocabulary
    kept = torch.randperm(whole)[: settings.vocabulary].sort().values
    save_drafter(randomize(drafter_class(settings.kind)(settings, target, kept)), folder, {"objective": {"k": K}}, {})
    return str(folder)


def in_foredraft(checkpoint: str, prompts: Any, k: int, length: int) -> list[dict[str, Any]]:
    from foredraft.inference.engine import Engine
    from foredraft.inference.loop import finished
    from foredraft.inference.messages import Request
    from foredraft.inference.settings import DecodeSettings
    from foredraft.models.settings import TargetSettings

    with Engine(
        checkpoint, DecodeSettings("sd", k, dtype="float32", copy=False), TargetSettings(compile=False)
    ) as engine:
        tokens = [engine.request(prompt).prompt if isinstance(prompt, str) else prompt for prompt in prompts]
        answers = finished(engine.run([Request(prompt, length) for prompt in tokens]))
    return [
        {
            "prompt": answer.request.prompt,
            "tokens": answer.tokens,
            "drafts": [step.draft for step in answer.rounds],
            "at": list(accumulate((step.accepted + 1 for step in answer.rounds[:-1]), initial=1)),
        }
        for answer in answers
    ]


def make_job(name: str, checkpoint: str, format: str, out: Path, prompts: Any, length: int) -> Job:
    from foredraft.models.formats.checkpoint import Checkpoint
    from foredraft.models.formats.export import export_drafter

    opened = Checkpoint(checkpoint)
    command = shlex.split(export_drafter(opened, format, out))
    arguments = command[command.index("serve") + 1 :]
    k = json.loads(arguments[2])["num_speculative_tokens"]
    job = {"name": name, "format": format, "export": str(out), "target": opened.target.name, "arguments": arguments}
    return job | {"answers": in_foredraft(checkpoint, prompts, k, length)}


def run_in(runtime: str, python: str, jobs: list[Job], folder: Path) -> list[Drafts]:
    path = folder / f"{runtime}.json"
    path.write_text(json.dumps(jobs))
    local = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    inline = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_CPU_OMP_THREADS_BIND": "nobind", "TORCHDYNAMO_DISABLE": "1"}
    command = [python, "-P", __file__, "--inside", runtime, str(path)]
    subprocess.run(command, env=os.environ | local | inline, stdout=sys.stderr, check=True)
    return json.loads(path.read_text())


def judge(runtime: str, job: Job, theirs: Drafts) -> bool:
    ours = [answer["drafts"] for answer in job["answers"]]
    # A runtime drafts once more after the last token, and makes the first token without a draft.
    pairs = [pair for both in zip(ours, theirs, strict=True) for pair in zip(*both, strict=False)]
    equal = sum(a == b for pair in pairs for a, b in zip(*pair, strict=False))
    total = sum(len(draft) for drafts in ours for draft in drafts)
    print(f"{runtime:12} {job['name']:52} {equal} of {total} draft tokens are equal")
    if job["name"] != "trained":
        return equal == total
    tokens = sum(len(answer["tokens"]) - 1 for answer in job["answers"])
    rates = tokens / sum(map(len, ours)), tokens / sum(len(drafts) - 1 for drafts in theirs)
    print(f"{'':12} tokens a round: {rates[0]:.3f} in Foredraft, {rates[1]:.3f} in {runtime}")
    return abs(rates[1] / rates[0] - 1) <= 0.02


def compare(arguments: argparse.Namespace, folder: Path) -> bool:
    torch.manual_seed(0)
    prompts = [torch.randint(128, (size,)).tolist() for size in (5, 60)]
    cases = {name: (format, "llama", {"rope_parameters": LLAMA3}, values) for name, (format, values) in CASES.items()}
    cases |= {name: ("vllm", *case) for name, case in FAMILIES.items()}
    jobs = []
    for index, (name, (format, kind, keys, values)) in enumerate(cases.items()):
        if not re.search(arguments.only, name):
            continue
        target = make_target(folder / f"target-{index}", kind, keys)
        checkpoint = make_drafter(target, values, folder / f"drafter-{index}")
        jobs.append(make_job(name, checkpoint, format, folder / f"export-{index}", prompts, 24))
    passed = []
    if arguments.speculators:
        native = [job for job in jobs if job["format"] == "speculators"]
        for job, drafts in zip(native, run_in("speculators", arguments.speculators, native, folder), strict=True):
            back = [answer["drafts"] for answer in in_foredraft(job["export"] + "-saved", prompts, K, 24)]
            passed += [judge("speculators", job, drafts), judge("and back", job, back)]
    if arguments.vllm:
        if arguments.trained:
            jobs.append(make_job("trained", arguments.trained, "vllm", folder / "trained", PROMPTS, 96))
        theirs = run_in("vllm", arguments.vllm, jobs, folder)
        passed += [judge("vLLM", job, drafts) for job, drafts in zip(jobs, theirs, strict=True)]
    return all(passed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--vllm", help="the Python of an environment with vLLM")
    parser.add_argument("--speculators", help="the Python of an environment with speculators")
    parser.add_argument("--trained", help="a trained drafter, to compare tokens a round in vLLM")
    parser.add_argument("--only", default="", help="run only the random cases whose name matches this pattern")
    parser.add_argument("--inside", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.inside:
        run, path = {"vllm": in_vllm, "speculators": in_speculators}[arguments.inside[0]], Path(arguments.inside[1])
        path.write_text(json.dumps([run(job) for job in json.loads(path.read_text())]))
        return
    if not arguments.vllm and not arguments.speculators:
        parser.error("give --vllm, --speculators or both")
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(not compare(arguments, Path(folder)))


if __name__ == "__main__":
    main()
