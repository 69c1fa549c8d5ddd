"""An evaluation's three files."""

import json
import logging
from pathlib import Path
from typing import Any

from foredraft.inference.messages import Answer, Prompt
from foredraft.models.common.files import atomic, read_json, set_aside, write_json

log = logging.getLogger(__name__)

FILES = ("results.json", "generations.jsonl", "report.html")


def read_results(out: Path) -> dict[str, Any] | None:
    found = read_json(out / "results.json") if all((out / name).exists() for name in FILES) else None
    return found if isinstance(found, dict) else None


def write_results(
    out: Path, results: dict[str, Any], prompts: list[Prompt], answers: dict[str, list[Answer]], tokenizer: Any
) -> None:
    from foredraft.inference.evaluation.report.pages import render_report  # matplotlib takes a while to import

    set_aside(out, FILES)
    with atomic(out / "generations.jsonl") as partial, partial.open("w", encoding="utf-8") as file:
        for index, prompt in enumerate(prompts):
            for mode, found in answers.items():
                tokens = found[index].tokens
                row = {"index": index, "mode": mode, "prompt": prompt.text, "token_ids": tokens}
                file.write(json.dumps(row | {"text": tokenizer.decode(tokens, skip_special_tokens=True)}) + "\n")
    write_json(out / "results.json", results)
    with atomic(out / "report.html") as partial:
        partial.write_text(render_report(results), encoding="utf-8")
    log.info("The report is %s", out / "report.html")
