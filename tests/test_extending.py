"""A user's own drafter, objective, loss and fan-out rule: the files of docs/extending.md, outside the checkout."""

import json
import os
import re
import subprocess
import sys
from dataclasses import asdict, replace
from pathlib import Path

import pytest
import test_commands
import tiny
import torch

from foredraft import commands, stages
from foredraft.conf.schema import Config
from foredraft.models import drafter, drafters
from foredraft.models.drafter import drafter_class, drafter_settings, register_drafter
from foredraft.models.errors import ForedraftError
from foredraft.models.formats.checkpoint import Checkpoint, save_drafter

PAGE = (Path(__file__).parents[1] / "docs" / "extending.md").read_text()
ALL_FOUR = "--config-dir conf drafter=recurrent objective=linear loss=kl fanout=shallow"
MORE_FILES = {
    "my_lab/broken.py": "import a_package_that_is_not_installed",
    "my_lab/more.py": """
from foredraft.models.drafters import eagle3

class Wider(eagle3.Eagle3): ...
class Eagle3(eagle3.Eagle3): ...

class Scaled:
    def __init__(self, scale: float): self.scale = scale
    def __call__(self, logits, teacher_logits): return self.scale * (logits - teacher_logits).square().mean(-1)

def mean(logits, teacher_logits): return logits.mean()
def constant(logits, teacher_logits): return teacher_logits.sum(-1)
def endless(accepted): return accepted.new_ones(len(accepted))
""",
    "conf/drafter/wider.yaml": "defaults: [eagle3, _self_]\n_target_: my_lab.more.Wider\nmlp: 96",
    "conf/loss/scaled.yaml": "_target_: my_lab.more.Scaled\nscale: 2",
}

foredraft = test_commands.foredraft


@pytest.fixture(autouse=True)
def lab(tmp_path, monkeypatch):
    """The user's folder, of which this process has yet to import or be told anything."""
    files = dict(re.findall(r"```\w+\n# (\S+)\n(.*?)```", PAGE, re.DOTALL))
    for name, text in (files | MORE_FILES).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(drafter, "_NAMED", {})
    yield
    forget_lab()


def forget_lab():
    drafter._NAMED.clear()
    for name in [name for name in sys.modules if name.startswith("my_lab")]:
        del sys.modules[name]


@pytest.fixture
def configs(monkeypatch):
    """What `foredraft train` would have run."""
    configs = []
    monkeypatch.setattr(commands, "train", configs.append)
    return configs


def test_the_pages_commands_train_and_evaluate(foredraft, source, prompts, tmp_path):
    small = f"""target.name={source.name} data.path={prompts} data.max_new_tokens=16 train.steps=4 eval.path={prompts}
        eval.limit=6 decode.max_new_tokens=8 decode.dtype=float32 decode.k=3""".split()
    train, evaluate = re.findall(r"^foredraft (.*)", PAGE, re.MULTILINE)
    assert foredraft(train, *small)[0] == 0
    status, _, error = foredraft(train, *small, "loss.temperature=2")
    assert status == 1 and "was made with objective.loss=" in error

    with (tmp_path / "my_lab/fanout.py").open("a") as file:
        file.write("\ndef shallow(*inputs, rule=shallow, **keys):\n    open('called', 'w').close()\n")
        file.write("    return rule(*inputs, **keys)\n")
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    subprocess.run([*test_commands.FOREDRAFT, *evaluate.split(), *small], env=environment, check=True, timeout=600)
    assert (tmp_path / "called").exists()

    out = tmp_path / "runs/mine"
    stored = json.loads((out / "drafter/config.json").read_text())
    assert (stored["drafter"]["kind"], stored["drafter"]["expansion"]) == ("recurrent", 4)
    assert stored["recipe"]["objective"]["function"] == {"_target_": "my_lab.objective.linear", "slope": 0.1}
    assert json.loads((out / "results.json").read_text())["modes"]["ssd"]["hit_rate"] is not None
    rows = [json.loads(line) for line in (out / "generations.jsonl").read_text().splitlines()]
    texts = {mode: [row["token_ids"] for row in rows if row["mode"] == mode] for mode in ("ar", "sd", "ssd")}
    assert texts["ar"] == texts["sd"] == texts["ssd"] != []


def test_the_pages_python_gives_the_same_settings(foredraft, configs):
    example = {}
    exec(re.search(r"## From Python\s+```python\n(.*?)```", PAGE, re.DOTALL)[1], example)
    assert foredraft(f"train {ALL_FOUR} drafter.expansion=4")[0] == 0
    assert configs == [example["config"]]

    settings = example["Recurrent"].Settings
    assert Config(drafter=settings(_target_="my_lab.drafter.Recurrent", expansion=4)).drafter == configs[0].drafter
    with pytest.raises(ForedraftError, match=r"drafter_settings\(YourDrafter"):
        Config(drafter=settings())


def test_their_keys_are_printed_overridden_and_swept(foredraft, configs):
    printed = foredraft(f"train {ALL_FOUR} objective.slope=0.3 --cfg job")[1]
    assert all(f"  {line}\n" in printed for line in ("expansion: 2", "slope: 0.3", "temperature: 1.0", "penalty: 0.5"))
    line = f"train -m {ALL_FOUR} loss.temperature=2,3 out=t${{loss.temperature}} fanout.penalty=1 drafter.layers=2"
    assert foredraft(line)[0] == 0
    assert [(config.out, config.objective.loss["temperature"]) for config in configs] == [("t2", 2), ("t3", 3)]
    assert (configs[0].decode.fanout_rule["penalty"], configs[0].drafter.layers) == (1, 2)


def test_a_subclass_of_ours_has_its_keys_and_a_kind_of_its_own(foredraft, configs):
    assert foredraft("train --config-dir conf drafter=wider drafter.qk_norm=true loss=scaled")[0] == 0
    assert configs[0].drafter == drafter_settings("wider", mlp=96, qk_norm=True)


def test_ours_go_through_the_same_door(foredraft, configs):
    line = "train drafter=mtp drafter._target_=foredraft.models.drafters.medusa.Medusa fanout=geometric"
    assert foredraft(line)[0] == 0
    assert configs[0].drafter == drafter_settings("medusa", vocabulary=None) and configs[0].objective.loss is None


def test_a_users_objective_and_loss_are_what_trains(source, prompts, tmp_path):
    def first_loss(name, **objective):
        config = tiny.config(source, tmp_path / name, prompts, steps=1)
        config.data.folder = str(tmp_path / "answers")
        stages.train(replace(config, objective=replace(config.objective, **objective)))
        return json.loads((tmp_path / name / "train/log.jsonl").read_text().splitlines()[0])

    one_depth = {"_target_": "my_lab.objective.linear", "slope": 1}
    single, double = (
        first_loss(str(scale), function=one_depth, loss={"_target_": "my_lab.more.Scaled", "scale": scale})
        for scale in (1, 2)
    )
    assert double["loss"] == 2 * single["loss"] > 0 and single["passes"] == 1


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ("loss=kl loss.temprature=2", "unknown key loss.temprature: did you mean loss.temperature?"),
        ("loss=kl +loss.beta=2", "unknown key loss.beta: my_lab.loss.kl takes logits, teacher_logits, temperature"),
        ("loss=kl loss.temperature=hot", "loss.temperature=hot must be of type float"),
        ("loss=kl loss.temperature=0", "must be finite"),
        ("loss=kl ~loss.temperature", "missing 1 required positional argument: 'temperature'"),
        ("loss._target_=my_lab.more.mean", "to losses [rows]"),
        ("loss._target_=my_lab.more.constant", "must be differentiable"),
        ("loss._target_=my_lab.broken.kl", "No module named 'a_package_that_is_not_installed'"),
        ("objective._target_=my_lab.more.endless", "weights are 0 from some depth on"),
        ("objective=linear objective.name=sync", "objective.name=sync must be unset"),
        ("+objective.slope=1", "unknown key objective.slope"),
        ("drafter=recurrent drafter.expansion=0", "drafter.expansion=0 must be at least 1"),
        ("drafter=recurrent +drafter.depth=2", "unknown key drafter.depth"),
        ("drafter._target_=my_lab.loss.kl", "must be a subclass of"),
        ("drafter._target_=my_lab.more.Eagle3", "rename the class"),
        ("fanout=shallow +fanout.boost=1", "boost: my_lab.fanout.shallow takes"),
    ],
)
def test_a_mistake_gets_one_line_before_any_work(foredraft, configs, keys, cause):
    status, _, error = foredraft(f"train --config-dir conf {keys}")
    assert (status, error.count("\n"), configs) == (1, 1, []) and cause in error


def test_a_checkpoint_imports_only_what_the_user_has_named(foredraft, source, tmp_path):
    kind = register_drafter("my_lab.drafter.Recurrent")
    save_drafter(drafter_class(kind)(drafter_settings(kind), source, torch.arange(32)), tmp_path / "saved", {}, {})
    forget_lab()
    generate = "generate checkpoint=saved prompt=hi decode.mode=sd decode.k=2 decode.max_new_tokens=4"
    generate += " target.compile=false"
    for line in generate, "plan checkpoint=saved", "train init=saved":
        status, _, error = foredraft(line)
        assert (status, error.count("\n")) == (1, 1) and "add 'drafter_classes=[my_lab.drafter.Recurrent]'" in error
    assert "my_lab" not in sys.modules

    path = tmp_path / "saved/config.json"
    path.write_text(path.read_text().replace("my_lab.drafter.", "my_lab.broken."))  # as if the class had moved
    assert foredraft(generate, "drafter_classes=[my_lab.drafter.Recurrent]")[0] == 0
    assert Checkpoint("saved").settings._target_ == "my_lab.drafter.Recurrent"


def test_a_file_among_our_drafters_needs_no_naming(foredraft, configs, tmp_path, monkeypatch):
    (tmp_path / "built_in").mkdir()
    (tmp_path / "built_in/gated.py").write_text("from my_lab.drafter import Recurrent as DRAFTER")
    (tmp_path / "conf/drafter/gated.yaml").write_text("defaults:\n  - /gated_settings@_here_\n  - _self_")
    monkeypatch.setattr(drafters, "__path__", [*drafters.__path__, str(tmp_path / "built_in")])
    assert foredraft("train --config-dir conf drafter=gated drafter.expansion=4")[0] == 0
    assert asdict(configs[0].drafter).items() >= {"kind": "gated", "expansion": 4, "_target_": None}.items()
