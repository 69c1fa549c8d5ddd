import os
from dataclasses import replace

import pytest
import tiny
import torch

from foredraft import stages
from foredraft.inference.runtime.loading import load_drafter
from foredraft.inference.speculator.local import LocalSpeculator
from foredraft.models.formats.checkpoint import open_checkpoint
from foredraft.models.settings import DrafterSettings

# The tests' models are too small to share out, and two workers' thread pools would spin against each other.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    return tiny.make_target(tmp_path_factory.mktemp("target"))


@pytest.fixture(scope="session")
def verifier(source):
    return tiny.verifier_for(source)


@pytest.fixture(scope="session")
def prompts(tmp_path_factory):
    return tiny.write_prompts(tmp_path_factory.mktemp("prompts") / "prompts.jsonl", tiny.texts(20))


@pytest.fixture(scope="session")
def checkpoints(source, tmp_path_factory):
    """Drafters that are good enough for long runs of accepted tokens, and poor enough for misses."""
    folder = tmp_path_factory.mktemp("drafters")
    many = tiny.write_prompts(folder / "prompts.jsonl", tiny.texts(128))
    config = tiny.config(source, folder / "eagle3", many, steps=40)
    mtp = replace(config, out=str(folder / "mtp"), drafter=DrafterSettings(kind="mtp", vocabulary=None))
    small = tiny.make_target(folder / "lm", num_hidden_layers=7)
    model = tiny.reference(source)
    del model.model.layers[7]
    model.config.num_hidden_layers = 7
    model.save_pretrained(small.name)
    return {"eagle3": str(stages.train(config)), "mtp": str(stages.train(mtp)), "lm": small.name}


@pytest.fixture(scope="session")
def speculators(source, checkpoints):
    found = {}
    for kind, name in checkpoints.items():
        drafter = load_drafter(open_checkpoint(name, source.name), "float32", tiny.DEVICE, compile=False)
        drafter.profile = drafter.profile or tiny.PROFILE
        found[kind] = LocalSpeculator(drafter)
    return found
