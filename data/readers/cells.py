"""Messages that a table holds as JSON text."""

import json
import re
from typing import Any

from foredraft.data.readers.conversations import COLUMN_TIERS, fold_name
from foredraft.models.errors import ForedraftError

# Python's single quotes match too, so that a list that pandas wrote is refused and not taken for a prompt.
MESSAGES_START = re.compile(r"""\s*(\[\s*\{|\{\s*["'](messages|conversations|role)["'])""")
ROLE_KEY = re.compile(r"""["'](role|from)["']\s*:""", re.IGNORECASE)
CONTENT_KEY = re.compile(r"""["'](content|value)["']\s*:""", re.IGNORECASE)


def with_messages(row: dict[str, Any], origin: str, column: str | None) -> dict[str, Any]:
    """The row, with messages in its prompt and its completion parsed. Other cells stay text."""
    filled = {fold_name(field) for field, cell in row.items() if cell is not None}
    tiers = [(fold_name(column),)] if column else COLUMN_TIERS
    lone_column = filled if len(row) == 1 else ()
    prompt_columns = next((tier for tier in tiers if filled.intersection(tier)), lone_column)
    wanted = {*prompt_columns, "completion"}
    return row | {field: parsed_messages(cell, origin) for field, cell in row.items() if fold_name(field) in wanted}


def parsed_messages(cell: Any, origin: str) -> Any:
    """The messages that are all of the cell's text, or else the cell as it is."""
    if not isinstance(cell, str):
        return cell
    if not (MESSAGES_START.match(cell) and ROLE_KEY.search(cell) and CONTENT_KEY.search(cell)):
        return cell
    text = cell.strip()
    try:
        messages, end = json.JSONDecoder().raw_decode(text)
    except (ValueError, RecursionError) as error:
        fix = "write them with json.dumps, or save the file as .jsonl"
        raise ForedraftError(f"{origin}: the messages {text!r:.40} are not valid JSON ({error}); {fix}") from None
    return messages if end == len(text) else cell  # a prompt may quote messages, and go on
