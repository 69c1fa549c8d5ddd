"""The files of a vLLM that extracts hidden states. It writes one for each request, and deletes none."""

import re
import secrets
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import FileLock


class StateFiles:
    """vLLM names a file after its request. Our request ids are random, so no other file has such a name."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._prefix = secrets.token_hex(16)
        self._folders: set[Path] = set()

    def new_request_id(self) -> str:
        return f"{self._prefix}-{secrets.token_hex(8)}"

    def find(self, reply: Any) -> Path | None:
        """The file that the reply names, if it is one of ours and is on this host's file system."""
        named = named_file(reply)
        if named is None or not re.fullmatch(rf"cmpl-{self._prefix}[\w-]+\.safetensors", named.name):
            return None
        with suppress(OSError):
            if _is_plain_file(_lock_of(named)):  # made before the reply is sent, unlike the file itself
                self._folders.add(named.parent)
                return named
        return None

    def take(self, path: Path) -> bytes:
        """Waits until the file is written, and deletes it. Empty if the server stopped before that."""
        with FileLock(_lock_of(path), self._timeout):
            content = path.read_bytes() if _is_plain_file(path) else b""
        _delete(path)
        return content

    def discard(self, reply: Any) -> None:
        if path := self.find(reply):
            with suppress(OSError), FileLock(_lock_of(path), self._timeout):
                _delete(path)

    def close(self) -> None:
        """A request that timed out or was cut off has left a file that no reply named."""
        for folder in list(self._folders):
            with suppress(OSError):
                for path in folder.glob(f"cmpl-{self._prefix}*"):
                    path.unlink(missing_ok=True)


def named_file(reply: Any) -> Path | None:
    try:
        return Path(reply["kv_transfer_params"]["hidden_states_path"])
    except (LookupError, TypeError):
        return None


def _lock_of(path: Path) -> Path:
    return path.with_name(f"{path.name}.lock")


def _is_plain_file(path: Path) -> bool:
    return not path.is_symlink() and path.is_file()


def _delete(path: Path) -> None:
    path.unlink(missing_ok=True)
    _lock_of(path).unlink(missing_ok=True)
