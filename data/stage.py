"""The data stage: what its folder holds already, what is to be added, and the summary at the end."""

import logging
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from foredraft.data.corpus import FORMAT_VERSION, Corpus, shard_path
from foredraft.data.dataset import Dataset, answer_stamp, target_stamp
from foredraft.data.extents import (
    DIGEST,
    PROMPTS,
    Extent,
    extend,
    extent_stamp,
    finished_shards,
    read_extents,
    write_extents,
)
from foredraft.data.prompts.mixing import Mix
from foredraft.data.readers.sources import counted
from foredraft.data.settings import DataSettings
from foredraft.data.shards import NO_ROOM, ShardWriter
from foredraft.data.survey import Survey
from foredraft.inference.verifier import Verifier
from foredraft.models.common.files import write_json
from foredraft.models.common.hardware import first_rank
from foredraft.models.common.stamps import Stamp, check_stamp, mismatch, read_stamp, write_stamp
from foredraft.models.errors import ForedraftError
from foredraft.models.source import Source

log = logging.getLogger(__name__)


class DataStage:
    """Making it reads every prompt, so a bad one is refused before any long work."""

    def __init__(
        self, source: Source, settings: DataSettings, seed: int, folder: Path, taps: tuple[int, ...] = ()
    ) -> None:
        """`taps` are the states that training will need, to be kept while the target answers."""
        self.source, self.settings, self.seed, self.folder, self.taps = source, settings, seed, folder, taps
        if read_stamp(folder):  # first, because another target or template also gives other texts
            check_stamp(folder, self._stamp())
        try:
            self.survey = self._survey()
            extents = self._extents()
        except ForedraftError as error:
            if not finished_shards(folder):
                raise
            advice = f"To train on the stored samples as they are, set data.path={folder}"
            raise ForedraftError(f"{str(error).rstrip('.')}. {advice}") from error
        by_server = settings.server.url is not None
        self.dataset = Dataset(source, folder, self._stamp(), extents, seed, settings.self_written, by_server)
        self.shards = self.dataset.shards

    def _stamp(self) -> Stamp:
        settings = self.settings
        seeded = settings.self_written or settings.temperature > 0
        return target_stamp(self.source) | answer_stamp(settings) | {"seed": self.seed if seeded else None}

    def _survey(self) -> Survey:
        survey = Survey(Mix(self.source, self.settings))
        drops = survey.drops
        if not survey.counts.total:
            raise self._too_few(0, drops.counts, drops.describe())
        if drops.firsts and first_rank():
            log.warning("Left out of %s: %s.%s", self.settings.origin, counted(drops.counts), drops.describe())
        return survey

    def _extents(self) -> list[Extent]:
        """The folder's, up to this run's, which may be a new one. A file counts by its texts, not by its name."""
        stored, prompts, digest = read_extents(self.folder), self.survey.counts.total, self.survey.digest
        for count, extent in enumerate(stored, start=1):
            if extent.prompts == prompts:
                if extent.digest != digest:
                    raise mismatch(self.folder, DIGEST, extent.digest, digest)
                return stored[:count]
        if stored:
            largest, counts = stored[-1], self.survey.counts_of(stored[-1].prompts)
            if counts.total != largest.prompts:  # fewer prompts, or no lower limit would give the stored ones
                raise mismatch(self.folder, PROMPTS, " and ".join(str(extent.prompts) for extent in stored), prompts)
            if (prefix_digest := self.survey.digest_of(counts)) != largest.digest:
                raise mismatch(self.folder, DIGEST, largest.digest, prefix_digest)
        return extend(stored, prompts, digest, self.settings.batch_size)

    def finished(self) -> bool:
        """Refuses a folder that holds other work."""
        check_stamp(self.folder, self.dataset.settings)
        if any(ours != stored for ours, stored in zip(self.dataset.extents, read_extents(self.folder), strict=False)):
            raise ForedraftError(f"another run has written other prompts to {self.folder} meanwhile: try again")
        complete = all(shard_path(self.folder, shard).exists() for shard in range(self.shards))
        return complete and finished_shards(self.folder) >= self.shards

    def begin(self) -> None:
        extents, stored = self.dataset.extents, read_extents(self.folder)
        if len(extents) <= len(stored):
            return
        if stored:
            log.info("Growing %s from %d to %d prompts", self.folder, stored[-1].prompts, extents[-1].prompts)
        write_stamp(self.folder, self.dataset.settings | extent_stamp(extents[:1]))
        write_extents(self.folder, extents)

    def write_shards(self, load: Callable[[], Verifier], rank: int = 0, ranks: int = 1) -> None:
        ShardWriter(self.dataset, self.survey, self.taps).write(range(rank, self.shards, ranks), load)

    def finish(self) -> None:
        folder, corpus = self.folder, Corpus(self.folder, self.shards)
        dropped = corpus.dropped + self.survey.drops.counts
        if corpus.conversations < 2:
            if dropped[NO_ROOM]:  # or a server with a longer context would find nothing left to do
                for shard in range(self.shards):
                    shard_path(folder, shard).unlink()
            raise self._too_few(corpus.conversations, dropped, self.survey.drops.describe())
        tokens = int(corpus.answer_lengths.sum())
        if self.shards >= finished_shards(folder):  # otherwise this run has only repaired its part of a larger folder
            counts = {"kept": len(corpus), "answer_tokens": tokens, "cut": corpus.cut, "dropped": dropped}
            write_json(folder / "summary.json", {"foredraft_format": FORMAT_VERSION, "shards": self.shards, **counts})
        if self.settings.mix:
            log.info("%s", self.survey.mix.describe())
        log.info("Kept %d prompts with %d answer tokens in %s", len(corpus), tokens, folder)
        log.info("Cut: %s. Dropped: %s.", counted(corpus.cut), counted(dropped))
        prompt, answer = (self.source.tokenizer.decode(part) for part in corpus[len(corpus) // 2])
        log.info("A sample, with the supervised span marked: %r >>> %r <<<", prompt[-300:], answer[:300])

    def _too_few(self, count: int, dropped: Counter[str], examples: str) -> ForedraftError:
        return ForedraftError(
            f"{self.settings.origin} gave {count} usable prompts, and training needs 2. "
            f"Dropped: {counted(dropped)}.{examples}"
        )
