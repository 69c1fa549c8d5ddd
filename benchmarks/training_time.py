"""Train speculators' EAGLE-3 on a folder of answers for a given CPU time, and score it beside other drafters.

    python benchmarks/training_time.py DATA --train OUT [--minutes 60]    # where speculators is installed
    python benchmarks/training_time.py DATA --score OUT DRAFTER ...

It takes the batches that `foredraft train` takes, and like it runs the target once for each sample. The score is that
of validation: ssd replayed on the answers that are held out.
"""

import argparse
from pathlib import Path
from time import process_time

import torch

from foredraft.conf.schema import QUICK_START_TARGET
from foredraft.data.corpus import Corpus
from foredraft.inference.runtime.loading import load_verifier
from foredraft.inference.settings import DecodeSettings
from foredraft.inference.speedups.allocator import keep_freed_memory
from foredraft.models.drafters.eagle3 import Eagle3
from foredraft.models.formats.checkpoint import open_checkpoint
from foredraft.models.settings import DrafterSettings
from foredraft.models.source import Source
from foredraft.train.features import LocalReader
from foredraft.train.feed import Feed
from foredraft.train.settings import TrainSettings
from foredraft.train.validation import Validation

CPU = torch.device("cpu")


def train(feed: Feed, source: Source, arguments: argparse.Namespace) -> None:
    """Its linear schedule goes by the clock, so that the run ends on time."""
    from peer_trainer import WARM_UP, Peer

    torch.manual_seed(0)
    peer = Peer(source, feed.draft_vocabulary(source.sizes.vocabulary, arguments.vocabulary), CPU)
    start = process_time()
    for step, (batch,) in enumerate(feed.from_step(0), 1):
        if (spent := (process_time() - start) / (60 * arguments.minutes)) >= 1:
            break
        samples = [feed.corpus[index] for index in batch]
        loss = peer.backward(samples, feed.features([prompt + answer[:-1] for prompt, answer in samples]), apart=True)
        peer.update(arguments.rate * min(spent / WARM_UP, (1 - spent) / (1 - WARM_UP)))
        print(f"step {step}: loss {loss:.2f} after {process_time() - start:.0f} s", flush=True)
    peer.model.save_pretrained(arguments.train)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--target", default=QUICK_START_TARGET)
    parser.add_argument("--train", type=Path)
    parser.add_argument("--minutes", type=float, default=60)
    parser.add_argument("--rate", type=float, default=6e-3)
    parser.add_argument("--vocabulary", type=int, default=8192)
    parser.add_argument("--score", nargs="*", default=[])
    arguments = parser.parse_args()

    keep_freed_memory()
    source = Source(arguments.target)
    verifier = load_verifier(source, "bfloat16", CPU, compile=False)
    verifier.configure(DecodeSettings(), Eagle3.choose_taps(DrafterSettings(), source.layers))
    feed = Feed(Corpus.open(arguments.data), LocalReader(verifier), TrainSettings(steps=10**9), seed=0, ranks=1)
    if arguments.train:
        train(feed, source, arguments)
    for name in arguments.score:
        drafter = open_checkpoint(name, source.name).read()
        figures, _ = Validation(feed, DecodeSettings(), 0).run(drafter, torch.bfloat16)
        print(name, figures)


if __name__ == "__main__":
    main()
