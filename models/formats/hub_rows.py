"""The first rows of a tensor on the hub, without the gigabytes of its file."""

import hashlib
import json
from contextlib import suppress

from filelock import FileLock
from huggingface_hub import get_session, hf_hub_url
from huggingface_hub.utils import build_hf_headers
from safetensors.torch import load_file
from torch import Tensor

from foredraft.models.common.files import atomic, cache_folder


def fetch_rows(repository: str, commit: str, file: str, name: str, count: int) -> Tensor | None:
    """Kept for later runs, which may be offline. None if they cannot be had, as from a mirror that serves no ranges."""
    with suppress(Exception):  # the hub's client does not export its errors; downloading the file will name the cause
        url = hf_hub_url(repository, file, revision=commit)
        path = cache_folder() / "rows" / hashlib.sha256(f"{url} {name} {count}".encode()).hexdigest()
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):
            if not path.exists():
                content = _shortened_file(url, name, count)
                with atomic(path) as partial:
                    partial.write_bytes(content)
        return load_file(path)[name]
    return None


def _shortened_file(url: str, name: str, count: int) -> bytes:
    """A safetensors file is its header's length in 8 bytes, that JSON header, and the tensors' bytes."""
    header_length = int.from_bytes(_fetch(url, 0, 8), "little")
    entry = json.loads(_fetch(url, 8, header_length))[name]
    (start, end), (rows, *widths) = entry["data_offsets"], entry["shape"]
    count = min(count, rows)
    size = (end - start) // rows * count
    header = json.dumps({name: entry | {"shape": [count, *widths], "data_offsets": [0, size]}}).encode()
    return len(header).to_bytes(8, "little") + header + _fetch(url, 8 + header_length + start, size)


def _fetch(url: str, start: int, size: int) -> bytes:
    headers = build_hf_headers() | {"Range": f"bytes={start}-{start + size - 1}"}
    with get_session().stream("GET", url, headers=headers, follow_redirects=True, timeout=60) as response:
        if response.status_code != 206:
            raise OSError(f"{url} gave HTTP {response.status_code} for a range")
        return response.read()
