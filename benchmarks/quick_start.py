"""The time and memory of `foredraft run`, with nothing compiled yet.

    python benchmarks/quick_start.py [key=value ...]

Memory is the largest sum of the resident sets of all its processes, sampled twice a second.
"""

import os
import subprocess
import sys
from contextlib import suppress
from tempfile import TemporaryDirectory
from time import perf_counter

import psutil
from huggingface_hub.constants import HF_HOME


def main() -> None:
    with TemporaryDirectory() as empty:
        caches = {"XDG_CACHE_HOME": empty, "TORCHINDUCTOR_CACHE_DIR": f"{empty}/inductor", "HF_HOME": HF_HOME}
        start, peak = perf_counter(), 0
        run = psutil.Popen([sys.executable, "-m", "foredraft", "run", *sys.argv[1:]], env=os.environ | caches)
        while run.poll() is None:
            with suppress(psutil.NoSuchProcess, psutil.TimeoutExpired, subprocess.TimeoutExpired):
                peak = max(peak, sum(each.memory_info().rss for each in [run, *run.children(recursive=True)]))
                run.wait(0.5)
    print(f"{(perf_counter() - start) / 60:.1f} minutes, {peak / 1e9:.1f} GB")
    sys.exit(run.returncode)


if __name__ == "__main__":
    main()
