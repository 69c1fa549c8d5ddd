"""The models whose own code the user lets run. They are kept in the environment, so that workers inherit them."""

import json
import os
from pathlib import Path

VARIABLE = "FOREDRAFT_TRUSTED_MODELS"


def trust(name: str) -> None:
    path = Path(name).expanduser()
    names = {*_trusted(), str(path.resolve()) if path.exists() else name}
    os.environ[VARIABLE] = json.dumps(sorted(names))


def is_trusted(name: str) -> bool:
    """`name` is a hub id, or a folder's resolved path."""
    return name in _trusted()


def _trusted() -> list[str]:
    return json.loads(os.environ.get(VARIABLE, "[]"))
