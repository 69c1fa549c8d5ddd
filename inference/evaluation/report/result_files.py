"""The files in which `evaluate`, `compare` and `plan` leave their results. Earlier ones are never overwritten."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from foredraft.inference.evaluation.report.tables import Table
from foredraft.models.common.files import atomic, read_json, set_aside, write_json

log = logging.getLogger(__name__)


class Report(NamedTuple):
    html: str
    tables: dict[str, Table]
    plots: dict[str, str]  # SVG documents


class ResultFiles(NamedTuple):
    """One command's: STEM.json, a page, tables/STEM-*.csv and plots/STEM-*.svg. The stem keeps commands apart."""

    stem: str
    page: str
    attachments: tuple[str, ...] = ()

    @property
    def names(self) -> list[str]:
        return [f"{self.stem}.json", self.page, *self.attachments]

    def read(self, out: Path) -> dict[str, Any] | None:
        """The results, if they were written to the end."""
        if not all((out / name).exists() for name in self.names):
            return None
        results = read_json(out / f"{self.stem}.json")
        return results if isinstance(results, dict) else None

    def write(
        self, out: Path, results: dict[str, Any], render: Callable[[dict[str, Any]], Report], *attachments: str
    ) -> None:
        """The data comes first, so that a failure to render loses no measurement, and the page last."""
        self.set_aside(out)
        for name, text in zip(self.attachments, attachments, strict=True):
            _write_text(out / name, text)
        write_json(out / f"{self.stem}.json", results)
        report = render(results)
        for name, table in report.tables.items():
            _write_text(out / "tables" / f"{self.stem}-{name}.csv", table.as_csv())
        for name, plot in report.plots.items():
            _write_text(out / "plots" / f"{self.stem}-{name}.svg", plot)
        _write_text(out / self.page, report.html)
        log.info("The report is %s. Its tables and plots are also in tables/ and plots/", out / self.page)

    def set_aside(self, out: Path, *others: str) -> None:
        """Moves this command's files, and `others`, to the next free `out/earlier/N`."""
        patterns = [*self.names, *others, f"tables/{self.stem}-*.csv", f"plots/{self.stem}-*.svg"]
        set_aside(out, [str(path.relative_to(out)) for pattern in patterns for path in out.glob(pattern)])


def _write_text(path: Path, text: str) -> None:
    with atomic(path) as partial:
        partial.write_text(text, encoding="utf-8")
