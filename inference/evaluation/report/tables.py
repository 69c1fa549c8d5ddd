"""Tables, built once for the terminal, the page and CSV."""

import csv
from dataclasses import dataclass
from io import StringIO
from typing import Any, NamedTuple

from tabulate import tabulate

Row = dict[str, Any]
Columns = dict[str, tuple[str, str]]  # for each key of a row: its heading and its format

COLUMNS: Columns = {
    "category": ("category", "{}"),
    "context": ("context, up to", "{}"),
    "rounds": ("rounds", "{}"),
    "prompts": ("prompts", "{}"),
    "batch_size": ("batch size", "{}"),
    "mode": ("mode", "{}"),
    "k": ("K", "{}"),
    "budget": ("budget", "{}"),
    "fanout": ("fan-out", "{}"),
    "glue": ("glue", "{}"),
    "hardware": ("hardware", "{}"),
    "tokens_per_second": ("tokens a second", "{:.1f}"),
    "seconds_per_token": ("seconds a token", "{:.4f}"),
    "speedup": ("speed-up", "{:.2f}x"),
    "projected_speedup": ("projected speed-up", "{:.2f}x"),
    "tokens_per_round": ("tokens a round", "{:.2f}"),
    "drafted_per_round": ("drafted a round", "{:.1f}"),
    "hit_rate": ("hit rate", "{:.2f}"),
    "redraft_rate": ("redraft rate", "{:.2f}"),
    "wait_share": ("target's wait", "{:.1%}"),
}
GROUP_LABELS = ("category", "prompts", "batch_size")  # shown only where a group of rows starts, so that it stands out
FORMULA_STARTS = ("=", "+", "-", "@")


class Cell(NamedTuple):
    value: str
    interval: str = ""


@dataclass
class Table:
    title: str
    columns: Columns
    rows: list[Row]  # a row's `intervals` has [low, high] by key

    @property
    def headings(self) -> list[str]:
        return [heading for heading, _ in self.columns.values()]

    def cells(self) -> list[list[Cell]]:
        lines, previous = [], None
        for row in self.rows:
            group = [row.get(key) for key in GROUP_LABELS]
            shown = {key: value for key, value in row.items() if key not in GROUP_LABELS or group != previous}
            lines.append([_cell(shown, key, form) for key, (_, form) in self.columns.items()])
            previous = group
        return lines

    def as_text(self) -> str:
        lines = [[" ".join(cell) for cell in line] for line in self.cells()]
        return f"{self.title}\n{tabulate(lines, self.headings, disable_numparse=True)}"

    def as_csv(self) -> str:
        """Headed by the JSON's keys, with unrounded numbers, and an interval in KEY_low and KEY_high."""
        by_column: dict[str, list[Any]] = {}
        for key in self.columns:
            by_column[key] = [_csv_value(row.get(key)) for row in self.rows]
            intervals = [row.get("intervals", {}).get(key) for row in self.rows]
            if any(intervals):
                by_column[f"{key}_low"] = [interval and interval[0] for interval in intervals]
                by_column[f"{key}_high"] = [interval and interval[1] for interval in intervals]
        file = StringIO()
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
        writer.writerow(by_column)
        writer.writerows(zip(*by_column.values(), strict=True))
        return file.getvalue()


def make_table(title: str, rows: list[Row], *keys: str, columns: Columns = COLUMNS) -> Table:
    """With those of `keys` that any row has."""
    return Table(title, {key: columns[key] for key in keys if any(key in row for row in rows)}, rows)


def printable(text: str) -> str:
    """Escapes control characters, and what UTF-8 cannot encode."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def _cell(row: Row, key: str, form: str) -> Cell:
    """Blank where a metric does not apply, and n/a where there was nothing to measure it on."""
    if key not in row:
        return Cell("")
    if row[key] is None:
        return Cell("n/a")
    if key == "k" and row.get("cutoffs"):
        return Cell(f"up to {row[key]}")
    bounds = [form.removesuffix("x").format(bound) for bound in row.get("intervals", {}).get(key, [])]
    return Cell(printable(form.format(row[key])), f"[{', '.join(bounds)}]" if bounds else "")


def _csv_value(value: Any) -> Any:
    """An apostrophe keeps a spreadsheet from running a user's text as a formula."""
    if not isinstance(value, str):
        return value
    text = printable(value)
    return f"'{text}" if text.lstrip().startswith(FORMULA_STARTS) else text
