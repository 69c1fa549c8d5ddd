"""Holds the taps of a real `vllm serve`, started by the command that Foredraft prints, to those computed here.

    python benchmarks/taps.py --vllm OTHER_VENV/bin/vllm [--target HuggingFaceTB/SmolLM2-135M-Instruct]

Both sides run in float32, and the server on loopback. Exits with 1 if a state differs, or if a file is left behind.
"""

import argparse
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from random import Random

import torch

from foredraft.conf.schema import QUICK_START_TARGET
from foredraft.data.answers.server import Server
from foredraft.inference.messages import Request
from foredraft.inference.runtime.loading import load_verifier
from foredraft.inference.settings import DecodeSettings
from foredraft.models.source import Source
from foredraft.train.features import LocalReader
from foredraft.train.settings import TapServerSettings
from foredraft.train.tap_server import TapServer, serve_command

CPU = torch.device("cpu")
TOLERANCE = 1e-3  # of a state's norm
OPTIONS = (
    "--dtype float32 --enforce-eager --max-model-len 256 --max-num-seqs 8 --max-num-batched-tokens 128 "
    "--kv-cache-memory-bytes 268435456 --gpu-memory-utilization 0.1 --worker-extension-cls vllm_on_cpu.Extension"
)
PRIVATE = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}


@contextmanager
def serving(vllm: Path, source: Source, taps: tuple[int, ...], folder: Path) -> Iterator[TapServerSettings]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = free.getsockname()
    settings = TapServerSettings(f"http://127.0.0.1:{address[1]}", retries=2)
    environment = os.environ | PRIVATE | {"TMPDIR": str(folder), "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
    environment["PATH"] = f"{vllm.absolute().parent}:{os.environ['PATH']}"
    environment["PYTHONPATH"] = str(Path(__file__).absolute().parent)
    command, log = f"{serve_command(source, settings, taps)} {OPTIONS}", folder / "log"
    with log.open("w") as output:
        server = subprocess.Popen(command, shell=True, env=environment, stdout=output, stderr=output, process_group=0)
    try:
        while "startup complete" not in log.read_text():
            if server.poll() is not None:
                sys.exit(log.read_text())
            time.sleep(1)
        yield settings
    finally:
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGTERM)
        server.wait()


def make_texts(source: Source, settings: TapServerSettings) -> list[list[int]]:
    """Prompts with the server's answers, so that it has them cached, and new texts that it must read in chunks."""
    random, vocabulary = Random(0), range(source.sizes.vocabulary)
    start = random.choices(vocabulary, k=130)
    prompts = [start[:length] + random.choices(vocabulary, k=5) for length in (0, 40, 120, 130)]
    with closing(Server(source, settings)) as server:
        answers = server.complete([Request(prompt, 16) for prompt in prompts], DecodeSettings(mode="ar"))
        answered = [prompts[index] + answer for index, answer in answers]
    return answered + [random.choices(vocabulary, k=length) for length in (2, 60, 200, 255)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vllm", type=Path, required=True, help="its executable")
    parser.add_argument("--target", default=QUICK_START_TARGET)
    arguments = parser.parse_args()

    source = Source(arguments.target)
    layers = source.layers
    taps = tuple(sorted({0, 2, layers // 2, layers - 3, layers, layers + 1}))
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:
        with serving(arguments.vllm, source, taps, Path(name)) as settings:
            texts = make_texts(source, settings)
            with closing(TapServer(source, settings, taps, torch.float32, CPU)) as server:
                theirs = list(server.read(texts))
        left = list(Path(name).rglob("*.safetensors*"))

    verifier = load_verifier(source, "float32", CPU, compile=False)
    verifier.configure(DecodeSettings(), taps)
    ours = list(LocalReader(verifier).read(texts))
    differences = []
    for tap in map(str, taps):
        expected, given = (torch.cat([states[tap] for states in side]) for side in (ours, theirs))
        differences.append(((given - expected).norm(dim=-1) / expected.norm(dim=-1)).max().item())
        print(f"tap {tap}: largest relative difference {differences[-1]:.1e} over {len(expected)} positions")
    print(f"files left: {len(left)}")
    sys.exit(bool(left) or not all(difference <= TOLERANCE for difference in differences))


if __name__ == "__main__":
    main()
