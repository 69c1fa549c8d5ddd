"""A first pass over all prompts. It finds a bad row before any long work, and tells what a higher limit adds."""

import hashlib
from array import array
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from tqdm import tqdm

from foredraft.data.prompts.mixing import Mix, Text
from foredraft.data.prompts.turns import Drops
from foredraft.models.common.hardware import first_rank

LIMITS = range(2**40)


class Counts(NamedTuple):
    """The prompts that the sources give at one `data.limit`."""

    files: dict[str, int]
    self_written: int

    @property
    def total(self) -> int:
        return sum(self.files.values()) + self.self_written

    def spans_after(self, earlier: "Counts") -> dict[str, slice]:
        return {key: slice(earlier.files[key], count) for key, count in self.files.items()}


class Survey:
    def __init__(self, mix: Mix) -> None:
        self.mix = mix
        self.drops = Drops(Counter())
        self.characters = {key: array("q") for key in mix.files}  # of each prompt
        self._prompts_in_rows = {key: array("q", [0]) for key in mix.files}  # at n, those of a file's first n rows
        texts = tqdm(self._read(), "checking", unit="prompt", delay=5, mininterval=5, disable=not first_rank())
        self.digest = _digest(texts)
        self.counts = Counts({key: len(lengths) for key, lengths in self.characters.items()}, mix.own_prompts)

    def _read(self) -> Iterator[Text]:
        for key in self.mix.files:
            for texts in self.mix.texts_by_row(key, self.drops):
                self.characters[key].extend(len(text.prompt) for text in texts)
                self._prompts_in_rows[key].append(len(self.characters[key]))
                yield from texts

    def counts_of(self, prompts: int) -> Counts:
        """At the lowest limit that gives this many prompts, or more. A stamp holds only their number, not the limit."""
        if not prompts:
            return Counts(dict.fromkeys(self.mix.files, 0), 0)
        limit = bisect_left(LIMITS, prompts, key=lambda limit: self._counts_at(limit).total)
        return self._counts_at(limit)

    def digest_of(self, counts: Counts) -> str | None:
        """This reads the files again."""
        return _digest(self.mix.texts(Counter(), counts.spans_after(self.counts_of(0))))

    def _counts_at(self, limit: int) -> Counts:
        """Never more than were surveyed."""
        rows = self.mix.rows_at(limit)
        files = {key: prompts[min(rows[key], len(prompts) - 1)] for key, prompts in self._prompts_in_rows.items()}
        self_written = sum(count for key, count in rows.items() if key not in files)
        return Counts(files, min(self_written, self.counts.self_written))


def _digest(texts: Iterable[Text]) -> str | None:
    digest, empty = hashlib.sha256(), True
    for text in texts:
        digest.update(repr(text).encode())
        empty = False
    return None if empty else digest.hexdigest()[:12]
