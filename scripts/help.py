"""What `--help` prints. The keys' meanings come from the manual, so that they are written once and load no torch."""

import difflib
import re
import shutil
import textwrap
from collections.abc import Iterable
from fnmatch import fnmatch
from pathlib import Path
from typing import NamedTuple

from foredraft import conf

MANUAL_PAGE = Path(conf.__file__).parents[1] / "docs" / "configuration.md"  # in a checkout and in a wheel alike


class Command(NamedTuple):
    summary: str
    example: str
    keys: str  # patterns, with spaces between them; one that starts with ! takes keys out again


class Key(NamedTuple):
    """A row of the manual's tables. It may stand for several keys."""

    names: list[str]
    default: str
    meaning: str


COMMANDS = {
    "run": Command(
        "data, train, evaluate and export in one go. With no overrides, the quick start",
        "target.name=HuggingFaceTB/SmolLM2-360M-Instruct data.path=prompts.jsonl out=runs/mine",
        "out seed preset init format dry_run target.name target.device drafter objective loss data.path "
        "data.limit data.max_new_tokens train.epochs eval.path",
    ),
    "data": Command(
        "prompts in, the target's own answers out",
        "data.path=prompts.jsonl data.max_new_tokens=256 out=runs/mine",
        "out seed preset dry_run target.* data.*",
    ),
    "train": Command(
        "train a drafter into OUT/drafter, or go on with a stopped run",
        "data.path=prompts.jsonl drafter.layers=2 train.epochs=5 out=runs/mine",
        "out seed preset arm init format dry_run target.* drafter* objective* loss data.path data.limit data.folder "
        "train.*",
    ),
    "evaluate": Command(
        "measure a checkpoint: a table, results.json and report.html",
        "checkpoint=runs/quickstart/drafter eval.path=questions.jsonl out=runs/measured",
        "out seed checkpoint drafter_classes target.* decode.* fanout eval.* !decode.mode",
    ),
    "compare": Command(
        "replay several drafters on the same answers: a table and comparison.html",
        "'compare.runs=[runs/quickstart,runs/medusa]' out=runs/compared",
        "out seed drafter_classes target.* compare.* eval.path eval.split eval.limit decode.max_new_tokens "
        "decode.dtype decode.k decode.copy decode.width decode.nodes decode.temperature decode.top_k decode.budget "
        "decode.fanout fanout decode.glue",
    ),
    "generate": Command(
        "stream one answer to a prompt",
        'checkpoint=runs/quickstart/drafter prompt="Why is the sky blue?"',
        "seed checkpoint drafter_classes prompt target.* decode.* fanout !decode.batch_size",
    ),
    "export": Command(
        "write a checkpoint for another runtime",
        "checkpoint=runs/quickstart/drafter format=sglang out=runs/sglang",
        "out checkpoint format target.name decode.k",
    ),
    "api": Command(
        "answer requests at an OpenAI-compatible endpoint",
        "checkpoint=runs/quickstart/drafter api.address=127.0.0.1:8000",
        "checkpoint drafter_classes target.* decode.* fanout api.* !decode.batch_size !decode.max_new_tokens",
    ),
    "serve": Command(
        "draft for many verifiers, which name its address in decode.service",
        "checkpoint=runs/quickstart/drafter serve.address=127.0.0.1:7710",
        "checkpoint drafter_classes target.name target.device target.compile decode.dtype decode.speculator_device "
        "fanout serve.*",
    ),
    "plan": Command(
        "projected speed, and the best K, budget and fallback, for other hardware",
        "checkpoint=runs/quickstart/drafter plan.hardware=h200 out=runs/plan",
        "out checkpoint target.name drafter decode.batch_size decode.k decode.budget decode.fallback plan.*",
    ),
}
USAGE = "\n".join(
    [
        "usage: foredraft COMMAND [key=value ...]\n",
        *(f"  {name:10}{command.summary}" for name, command in COMMANDS.items()),
        "\nforedraft COMMAND --help lists a command's keys, and foredraft --version prints the release.",
    ]
)
FLAGS = (
    "--cfg job prints all settings, --multirun sweeps them, and --config-dir adds your own YAML files. "
    "A command that runs another's stage also takes that one's keys."
)


def command_help(name: str) -> str:
    command, width = COMMANDS[name], min(shutil.get_terminal_size().columns, 120)
    lines = [f"foredraft {name}: {command.summary}", "", f"  foredraft {name} {command.example}", ""]
    for key in documented_keys():
        if any(_takes(command, each) for each in key.names):
            default = f"  (default: {key.default})" if key.default else ""
            lines.append(", ".join(key.names) + default)
            lines += textwrap.wrap(key.meaning, width, initial_indent="    ", subsequent_indent="    ")
    return "\n".join([*lines, "", textwrap.fill(FLAGS, width)])


def _takes(command: Command, key: str) -> bool:
    patterns = command.keys.split()
    return f"!{key}" not in patterns and any(fnmatch(key, pattern) for pattern in patterns)


def documented_keys() -> list[Key]:
    page = MANUAL_PAGE.read_text(encoding="utf-8")
    tables = page.partition("## From Python")[0]
    rows = re.findall(r"^\| (`.*?`) \|(.*?)\|(.*?)\|$", tables, re.MULTILINE)
    return [Key(_plain(names).split(", "), _plain(default), _plain(meaning)) for names, default, meaning in rows]


def _plain(markdown: str) -> str:
    return re.sub(r"\[([^\]]*)\]\([^)]*\)", r"\1", markdown).replace("`", "").strip()


def did_you_mean(wrong: str, known: Iterable[str]) -> str:
    """The end of an error message, or nothing. A key in the wrong section counts before one that is misspelt."""
    known = list(dict.fromkeys(known))
    misplaced = [key for key in known if key != wrong and key.rpartition(".")[2] == wrong.rpartition(".")[2]]
    close = misplaced[:3] or difflib.get_close_matches(wrong, known, n=1, cutoff=0.7)
    return f": did you mean {' or '.join(close)}?" if close else ""
