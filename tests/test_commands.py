"""The commands, as users type them."""

import fnmatch
import json
import logging
import os
import shlex
import shutil
import signal
import subprocess
import sys
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path

import psutil
import pytest
import tiny
from filelock import FileLock

from foredraft import cli, commands
from foredraft.conf.schema import Config
from foredraft.help import COMMANDS, documented_keys
from foredraft.models.common.files import flatten
from foredraft.models.drafter import drafter_kinds, drafter_settings
from foredraft.train.features import Features

FOREDRAFT = [sys.executable, "-m", "foredraft"]
SMALL = "data.max_new_tokens=16 train.steps=4 decode.max_new_tokens=12 decode.dtype=float32 decode.k=5"


@pytest.fixture
def foredraft(monkeypatch, capsys, tmp_path):
    """Runs a command in this process, and returns its exit status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)
    for name in "handlers", "propagate", "level":
        monkeypatch.setattr(logging.getLogger("foredraft"), name, getattr(logging.getLogger("foredraft"), name))

    def run(line, *more):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["foredraft", *line.split(), *more])
        try:
            cli.main()
        except SystemExit as end:
            return end.code, *capsys.readouterr()
        return 0, *capsys.readouterr()

    return run


@pytest.mark.parametrize("drafter", ["eagle3", "mtp"])
def test_run_goes_from_a_target_to_figures_and_reuses_them(foredraft, source, prompts, tmp_path, drafter):
    rows = [{"turns": [text, "and?"], "category": "ab"[index % 2]} for index, text in enumerate(tiny.texts(5, seed=9))]
    (tmp_path / "bench.jsonl").write_text("\n".join(map(json.dumps, rows)))
    line = f"run out=o target.name={source.name} drafter={drafter} data.path={prompts} {SMALL}"
    line += " eval.path=bench.jsonl eval.limit=4"
    status, table, _ = foredraft(line)
    assert status == 0 and "ssd" in table
    assert "vllm serve" in table and (tmp_path / "o/export/model.safetensors").exists()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["bench.jsonl", "o"]

    results = json.loads((tmp_path / "o/results.json").read_text())
    assert results["prompts"] == 4 and {name: each["prompts"] for name, each in results["categories"].items()} == {
        "a": 2,
        "b": 2,
    }
    ar, sd, ssd = results["modes"].values()
    assert ssd["speedup"] == ssd["tokens_per_second"] / ar["tokens_per_second"]
    assert sd["tokens_per_round"] >= 1 and 0 <= ssd["hit_rate"] <= 1
    generations = [json.loads(row) for row in (tmp_path / "o/generations.jsonl").read_text().splitlines()]
    expected = [(index, mode, rows[index]["turns"][0]) for index in range(4) for mode in ("ar", "sd", "ssd")]
    assert [(row["index"], row["mode"], row["prompt"]) for row in generations] == expected
    assert all(row["token_ids"] == generations[3 * row["index"]]["token_ids"] for row in generations)

    status, again, notes = foredraft(line)
    assert (status, again, notes.count("Reusing")) == (0, table, 3)
    assert foredraft(line, "eval.modes=[sd]")[0] == 0
    assert list(json.loads((tmp_path / "o/results.json").read_text())["modes"]) == ["sd"]
    assert json.loads((tmp_path / "o/earlier/1/results.json").read_text()) == results


def test_run_evaluates_on_held_out_prompts_and_serves_the_best_k(foredraft, source, tmp_path, monkeypatch):
    texts, used, look_up = tiny.texts(40), set(), Features._ask
    monkeypatch.setattr(Features, "_ask", lambda self, read: used.update(map(tuple, read)) or look_up(self, read))
    path = tiny.write_prompts(tmp_path / "mine.jsonl", texts)
    line = f"run out=o target.name={source.name} data.path={path} {SMALL} decode.k=auto eval.modes=[ar,sd]"
    status, said, _ = foredraft(line)
    assert status == 0 and "Measured on prompts held out of your data" in said

    asked = {json.loads(row)["prompt"] for row in (tmp_path / "o/generations.jsonl").read_text().splitlines()}
    trained = [source.tokenizer.decode(text) for text in used]
    assert len(asked) == 4 and asked < {f"<user>{text}<end><bot>" for text in texts}
    assert len(trained) == 36 and not any(text.startswith(tuple(asked)) for text in trained)

    best = json.loads((tmp_path / "o/results.json").read_text())["other_runtimes"]["k"]
    assert f"a fixed K={best}," in said and f'"num_speculative_tokens": {best}}}' in said
    assert '"num_speculative_tokens": 8}' in foredraft("export checkpoint=o/drafter out=o/export decode.k=8")[1]


def test_evaluate_sweeps_batches_live_and_settings_by_replay(foredraft, checkpoints, prompts, tmp_path):
    line = f"evaluate checkpoint={checkpoints['eagle3']} out=o eval.path={prompts} eval.limit=6 {SMALL}"
    line += " eval.batch_sizes=[3]"
    share = f"eval.verifier_share={tiny.DEVICE.type == 'cpu'}"
    assert foredraft(line, share, "eval.sweep.k=[2,5]", "eval.sweep.budget=[1,16]")[0] == 0
    results = json.loads((tmp_path / "o/results.json").read_text())
    assert [(each["batch_size"], list(each["modes"])) for each in results["batch_sizes"]] == [
        (n, ["ar", "sd", "ssd"]) for n in (1, 3)
    ]
    swept = {(point["k"], point["budget"]): point for point in results["sweep"] if point["mode"] == "ssd"}
    assert [point["k"] for point in results["sweep"] if point["mode"] == "sd"] == [2, 5]
    assert all(point["projected_speedup"] > 0 for point in results["sweep"])
    assert swept[5, 1]["hit_rate"] < swept[5, 16]["hit_rate"] == results["modes"]["ssd"]["hit_rate"]
    assert swept[2, 16]["tokens_per_round"] <= 3


def test_generate_prints_only_the_text(foredraft, source, checkpoints):
    line = f"generate checkpoint={checkpoints['eagle3']} prompt=hello decode.dtype=float32"
    (_, plain, _), (status, text, notes) = (foredraft(line, f"decode.mode={mode}") for mode in ("ar", "sd"))
    assert (status, text) == (0, plain) and set(text) <= {*tiny.LETTERS, "\n"} and "tokens a round" in notes


@pytest.mark.parametrize(
    "text", ["What's 2+2, (really)?", "a=b [c] {d}", "${oc.env:HOME} \\${x} \\", "007", "null", "é\n 中 ", '"a" or "b"']
)
def test_a_prompt_arrives_as_typed(foredraft, monkeypatch, text):
    configs = []
    monkeypatch.setattr(commands, "generate", configs.append)
    assert foredraft("generate", f"prompt={text}", "out=my runs (1)/é")[0] == 0
    assert (configs[0].prompt, configs[0].out) == (text, "my runs (1)/é")


@pytest.mark.parametrize(
    "text", ["20270102_1530", "007", "1e3", "1.10", "True", "Null", "a,b", "[a]", "int(3)", "a\\ b "]
)
def test_paths_and_names_arrive_as_typed(foredraft, monkeypatch, text):
    configs = []
    monkeypatch.setattr(commands, "train", configs.append)
    keys = "out", "++init", "data.column", "train.wandb", "compare.baseline"
    assert foredraft("train", *(f"{key}={text}" for key in keys))[0] == 0
    (config,) = configs
    assert {config.out, config.init, config.data.column, config.train.wandb, config.compare.baseline} == {text}


def test_so_do_those_in_lists_and_sweeps(foredraft, monkeypatch):
    configs = []
    monkeypatch.setattr(commands, "train", configs.append)
    line = "train -m out=1_0,02 compare.runs=[007,'1,2',a/1_0] data.mix=[{path:2027_01,weight:2},{path:null}]"
    assert foredraft(line, "init=${out}/x")[0] == 0
    assert [(config.out, config.init) for config in configs] == [("1_0", "1_0/x"), ("02", "02/x")]
    assert configs[0].compare.runs == ["007", "1,2", "a/1_0"]
    assert [(part.path, part.weight) for part in configs[0].data.mix] == [("2027_01", 2), (None, 1)]


def test_hydra_flags_work(foredraft, monkeypatch, tmp_path):
    configs = []
    monkeypatch.setattr(commands, "train", configs.append)
    (tmp_path / "mine=1/drafter").mkdir(parents=True)
    (tmp_path / "mine=1/drafter/deep.yaml").write_text("layers: 3\n")
    assert foredraft("train out=o --multirun drafter=deep --config-dir mine=1 objective=ssd,sync")[0] == 0
    assert [(c.out, c.objective.name, c.drafter.layers) for c in configs] == [("o/0", "ssd", 3), ("o/1", "sync", 3)]
    assert foredraft("train preset=qwen3-8b train.epochs=5")[0] == 0
    assert (configs[2].target.name, configs[2].train.epochs) == ("Qwen/Qwen3-8B", 5)
    assert "budget: 16" in foredraft("evaluate --cfg job")[1]


def test_help_has_a_commands_own_keys_and_imports_no_torch():
    script = "import sys; from foredraft.cli import main; main(); assert not {'torch', 'hydra'} & {*sys.modules}"
    text = subprocess.check_output([sys.executable, "-c", script, "generate", "seed=1", "--help"], text=True)
    assert "decode.temperature  (default: 0)\n    0 is greedy" in text
    assert "foredraft generate checkpoint=" in text and "train." not in text and "](" not in text


def test_help_knows_every_key_and_its_examples_are_valid(foredraft, monkeypatch):
    documented = {name for key in documented_keys() for name in key.names}
    keys = {*flatten(asdict(Config())), "target.template", "plan.figures"}
    keys |= {f"drafter.{key}" for kind in drafter_kinds() for key in asdict(drafter_settings(kind))}
    set_by_groups = {"drafter.kind", "drafter._target_", "objective.name", "objective.function", "objective.loss"}
    assert keys - documented - {"decode.fanout_rule"} == set_by_groups
    assert documented - keys == {"drafter", "objective", "loss", "fanout", "preset", "arm"}
    for name, command in COMMANDS.items():
        assert all(fnmatch.filter(documented, pattern.lstrip("!")) for pattern in command.keys.split())
        monkeypatch.setattr(commands, name, lambda config: None)
        assert foredraft(name, *shlex.split(command.example))[0] == 0
    assert foredraft("--version")[1] == f"foredraft {version('foredraft')}\n"


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("fly", "unknown command fly"),
        ("evalute", "did you mean evaluate?"),
        ("run decode.kk=3", "unknown key decode.kk: did you mean decode.k?"),
        ("run +decode.temprature=1", "did you mean decode.temperature?"),
        ("run epochs=1", "did you mean train.epochs?"),
        ("run trian.clip=1", "unknown key trian.clip: did you mean train.clip?"),
        ("run target.name={target} eval.batch_sizes=[64]", "at most the 24 prompts"),
        ("run decode.k=0", "decode.k=0"),
        ("run decode.k=2.5", "decode.k"),
        ("run train.steps=many", "train.steps"),
        ("run decode.mode=fast", "decode.mode=fast"),
        ("run eval.modes=[ar,xd]", "eval.modes"),
        ("run eval.modes=ar", "eval.modes"),
        ("run drafter=oracle", "drafter/oracle"),
        ("run seed", "seed"),
        ("run target.name=./nowhere", "target.name=./nowhere"),
        ("run target.name={target} data.path=gone.jsonl", "gone.jsonl"),
        ("run target.name={target} eval.path=gone.jsonl", "gone.jsonl"),
        ("run target.name={target} eval.sweep.k=[0]", "eval.sweep"),
        ("run target.name={target} target.device=tpu", "target.device"),
        ("evaluate", "checkpoint is not set"),
        ("evaluate checkpoint=runs/gone", "checkpoint=runs/gone does not exist"),
        ("export checkpoint={drafter} format=onnx", "format=onnx"),
        ("generate checkpoint={drafter}", "prompt is not set"),
        ("generate checkpoint={drafter} prompt=" + "a" * 600, "context limit of 512"),
    ],
    ids=lambda value: value[:50],
)
def test_bad_input_gets_one_line_and_writes_nothing(foredraft, source, checkpoints, tmp_path, line, cause):
    status, text, error = foredraft(line.format(target=source.name, drafter=checkpoints["eagle3"]))
    assert (status, text, error.count("\n")) == (1, "", 1) and cause in error
    assert not list(tmp_path.iterdir())


def test_two_runs_cannot_write_to_one_folder(foredraft, source, prompts, tmp_path):
    (tmp_path / "data").mkdir()
    with FileLock(tmp_path / "data" / ".lock"):
        status, _, error = foredraft(f"data out=. target.name={source.name} data.path={prompts}")
    assert status == 1 and "another run is writing" in error


@pytest.mark.parametrize("end", [signal.SIGINT, signal.SIGKILL])
def test_no_process_is_left_behind(checkpoints, tmp_path, end):
    many = tiny.write_prompts(tmp_path / "many.jsonl", tiny.texts(2000))
    arguments = [
        "evaluate",
        f"checkpoint={checkpoints['eagle3']}",
        f"out={tmp_path}",
        f"eval.path={many}",
        "eval.modes=[ssd]",
    ]
    heeding = {"preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}  # a background job ignores it
    with subprocess.Popen([*FOREDRAFT, *arguments], stderr=subprocess.PIPE, **heeding) as process:
        seen = b""
        while b"evaluate:" not in seen and process.poll() is None:
            seen += process.stderr.read1()
        children = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(end)
        _, errors = process.communicate(timeout=60)
    _, alive = psutil.wait_procs(children, timeout=3)
    assert children and all(child.status() == psutil.STATUS_ZOMBIE for child in alive)
    assert b"Traceback" not in errors and process.returncode == (130 if end == signal.SIGINT else -end)


def test_the_wheel_works_outside_the_checkout(source, prompts, tmp_path):
    unwanted = shutil.ignore_patterns(".*", "build", "runs", "*.egg-info", "__pycache__")
    checkout = shutil.copytree(Path(__file__).parents[1], tmp_path / "checkout", ignore=unwanted)
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", tmp_path, checkout],
        check=True,
        capture_output=True,
    )
    shutil.rmtree(checkout)
    site = tmp_path / "site"
    shutil.unpack_archive(next(tmp_path.glob("*.whl")), site, "zip")
    assert sorted(path.name.split("-")[0] for path in site.iterdir()) == ["foredraft", "foredraft"]
    line = f"run target.name={source.name} data.path={prompts} eval.limit=2 eval.modes=[sd] {SMALL}"
    script = "import sys; from foredraft.cli import main; main(); " + (
        f"assert all(m.__file__.startswith({str(site)!r}) for n, m in sys.modules.items() if n.startswith('foredraft'))"
    )
    subprocess.run(
        [sys.executable, "-c", script, *line.split()],
        check=True,
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(site)},
    )
    assert (tmp_path / "runs/quickstart/report.html").exists()
    assert (site / "foredraft/docs/configuration.md").exists()  # for --help
