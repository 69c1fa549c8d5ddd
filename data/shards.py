"""Answering prompts, one shard at a time. A stopped run loses only the shards under way."""

import logging
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from itertools import chain, islice, pairwise
from typing import NamedTuple

from foredraft.data.answers.local import Answerer, LocalTarget
from foredraft.data.answers.server import Server
from foredraft.data.corpus import Sample, prompt_hash, shard_path, write_shard
from foredraft.data.dataset import SERVER_MARK, Dataset, sampling_of
from foredraft.data.progress import DataProgress
from foredraft.data.prompts.mixing import Text, Turn, encode_turns
from foredraft.data.prompts.self_written import Kind, kind_of, write_prompts
from foredraft.data.states import StateWriter, delete_shard_states
from foredraft.data.survey import Counts, Survey
from foredraft.inference.engine import make_request
from foredraft.inference.messages import request_seed
from foredraft.inference.verifier import Verifier
from foredraft.models.errors import ForedraftError

log = logging.getLogger(__name__)

NO_ROOM = "too long for the answering server"
CHARACTERS_A_TOKEN = 4  # only for the time left


def answer_seed(seed: int, prompt: list[int]) -> int:
    return request_seed(seed, prompt_hash(prompt))


@dataclass
class Increment:
    """The prompts that one extent adds to the one before: first the files', then those that the target writes."""

    shards: range
    shard_size: int
    before: Counts
    after: Counts

    def positions(self, shard: int) -> range:
        start = self.shards.index(shard) * self.shard_size
        return range(self.after.total - self.before.total)[start : start + self.shard_size]

    def kinds(self, shard: int) -> dict[int, Kind]:
        """Of the shard's self-written prompts, by their numbers in the folder. Each increment has all kinds."""
        count = self.after.self_written - self.before.self_written
        from_files = self.after.total - self.before.total - count
        indices = [position - from_files for position in self.positions(shard) if position >= from_files]
        return {self.before.self_written + index: kind_of(index, count) for index in indices}


class _Pending(NamedTuple):
    """A shard whose answers have been asked for."""

    shard: int
    prompts: int
    answered: Iterator[tuple[Turn, list[int]]]
    dropped: Counter[str]
    states: StateWriter | None


class ShardWriter:
    def __init__(self, dataset: Dataset, survey: Survey, taps: tuple[int, ...]) -> None:
        self.source, self.folder, self.seed = dataset.source, dataset.folder, dataset.seed
        self.survey, self.settings = survey, survey.mix.settings
        self.sampling = replace(sampling_of(dataset.settings), mode="ar")
        self.taps = taps if self.settings.local and self.settings.states_gb else ()
        counts = [survey.counts_of(0), *(survey.counts_of(extent.prompts) for extent in dataset.extents)]
        bounds = [0, *(extent.shards for extent in dataset.extents)]
        self.increments = [
            Increment(range(*shards), self.settings.batch_size, before, after)
            for shards, (before, after) in zip(pairwise(bounds), pairwise(counts), strict=True)
        ]

    def write(self, shards: range, load: Callable[[], Verifier]) -> None:
        """Those of `shards` that are missing."""
        missing = {shard for shard in shards if not shard_path(self.folder, shard).exists()}
        if not missing:
            return
        verifier = load() if self.settings.local else None
        if self.taps:
            log.info("Keeping up to data.states_gb=%g of the target's states on disk", self.settings.states_gb)
        pending = deque[_Pending]()
        with ExitStack() as cleanup:
            progress = cleanup.enter_context(closing(self._progress(shards, missing)))
            if target := self._target(verifier, progress):
                cleanup.callback(target.close)
            for increment, shard, texts in self._read(missing):
                pending.append(self._ask(increment, shard, texts, target))
                if len(pending) > (target.ahead if target else 0):
                    self._save(pending.popleft(), progress)
            while pending:
                self._save(pending.popleft(), progress)

    def _read(self, missing: set[int]) -> Iterator[tuple[Increment, int, list[Text]]]:
        """The files' texts for each missing shard. They are read only as far as they are needed."""
        for increment in self.increments:
            last = max(missing.intersection(increment.shards), default=-1)
            stream = self.survey.mix.texts(Counter(), increment.after.spans_after(increment.before))
            for shard in range(increment.shards.start, last + 1):
                texts = list(islice(stream, increment.shard_size))
                if shard in missing:
                    yield increment, shard, texts

    def _target(self, verifier: Verifier | None, progress: DataProgress) -> Answerer | None:
        if verifier:
            return LocalTarget(verifier, self.settings.batch_size, progress.advance)
        return Server(self.source, self.settings.server) if "target" in self.settings.answerers else None

    def _progress(self, shards: range, missing: set[int]) -> DataProgress:
        """A shard's cost is about how many tokens the target reads and writes for it."""
        costs, prompts = {}, {}
        for increment in self.increments:
            spans = increment.after.spans_after(increment.before)
            lengths = chain.from_iterable(self.survey.characters[key][span] for key, span in spans.items())
            for shard in increment.shards:
                read = sum(islice(lengths, increment.shard_size)) / CHARACTERS_A_TOKEN
                if shard in shards:
                    prompts[shard] = len(increment.positions(shard))
                    self_written = sum(kind.cost for kind in increment.kinds(shard).values())
                    costs[shard] = round(read + self_written) + prompts[shard] * self.settings.new_tokens
        answered = sum(count for shard, count in prompts.items() if shard not in missing)
        return DataProgress(costs, missing, sum(prompts.values()), answered)

    def _ask(self, increment: Increment, shard: int, texts: list[Text], target: Answerer | None) -> _Pending:
        turns, kinds = encode_turns(self.source, texts), increment.kinds(shard)
        count, dropped = len(increment.positions(shard)), Counter[str]()
        if len(turns) + len(kinds) != count:
            raise ForedraftError(f"{self.settings.origin} changed while it was being answered")
        from_file = [(turn, turn.answer) for turn in turns if turn.answer is not None]
        if target is None:
            return _Pending(shard, count, iter(from_file), dropped, None)

        asked = [turn for turn in turns if turn.answer is None]
        for prompt in write_prompts(self.source, target, kinds, self.seed, dropped):
            asked.append(Turn(prompt, None, prompt_hash(prompt)))
        requests = [
            make_request(self.source, prompt, self.settings.new_tokens, answer_seed(self.seed, prompt), "a prompt")
            for prompt, _, _ in asked
        ]
        states = self._state_writer(increment)
        if isinstance(target, LocalTarget):
            answers = target.complete(requests, self.sampling, states)
        else:
            answers = target.complete(requests, self.sampling)
        from_target = ((asked[index], tokens) for index, tokens in answers)
        return _Pending(shard, count, chain(from_file, from_target), dropped, states)

    def _state_writer(self, increment: Increment) -> StateWriter | None:
        """Each shard gets an equal part of the room, so what is kept depends neither on ranks nor on interruptions."""
        max_bytes = self.settings.states_gb * 1e9 / len(increment.shards)
        return StateWriter(self.folder, self.taps, self.source.sizes.hidden, max_bytes) if self.taps else None

    def _save(self, pending: _Pending, progress: DataProgress) -> None:
        samples, conversations, cut = [], [], Counter[str]()
        progress.answered += pending.dropped.total()
        for count, (turn, uncut) in enumerate(pending.answered, start=1):
            room = self.source.context - len(turn.prompt)
            answer = uncut[: min(self.settings.file_tokens or room, room)]
            progress.count_answer(count / pending.prompts)
            if reason := self._drop_reason(turn, answer):
                pending.dropped[reason] += 1
                continue
            if len(answer) < len(uncut) or (turn.answer is None and answer[-1] not in self.source.stop_tokens):
                cut["the answer reached its length limit"] += 1
            samples.append(Sample(turn.prompt, answer))
            conversations.append(turn.conversation)
        delete_shard_states(self.folder, pending.shard)  # a run under other settings may have left them
        if pending.states:
            pending.states.write(pending.shard)
        counts = {"dropped": pending.dropped, "cut": cut}
        if self.settings.server.url is not None:
            self.folder.mkdir(parents=True, exist_ok=True)
            (self.folder / SERVER_MARK).touch()
        write_shard(shard_path(self.folder, pending.shard), samples, counts, conversations)
        progress.finish_shard()

    def _drop_reason(self, turn: Turn, answer: list[int]) -> str | None:
        if turn.answer is None and not answer:
            return NO_ROOM
        if len(answer) < 2:
            return "the answer leaves nothing to draft"
        if turn.answer and not self.source.stop_tokens.isdisjoint(turn.answer[:-1]):
            return "the answer holds a stop token"
        return None
