"""The data stage: prompts in, answers out, one resumable shard at a time."""

import hashlib
import logging
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from tqdm import tqdm

from foredraft.data.answers.local import Completes, LocalTarget
from foredraft.data.answers.server import Server
from foredraft.data.corpus import FORMAT_VERSION, Corpus, Sample, prompt_hash, shard_path, write_shard
from foredraft.data.progress import DataProgress
from foredraft.data.prompts.mixing import Mix, Turn, encode_turns
from foredraft.data.prompts.self_written import QUESTIONS, VARIED, Kind, kind_of, write_prompts
from foredraft.data.readers.sources import counted
from foredraft.data.settings import DataSettings
from foredraft.data.states import StateWriter, delete_shards_states
from foredraft.inference.engine import make_request
from foredraft.inference.messages import request_seed
from foredraft.inference.settings import DecodeSettings
from foredraft.inference.verifier import Verifier
from foredraft.models.chat.prompts import encode_prompt
from foredraft.models.common.files import read_stamp, write_json
from foredraft.models.common.hardware import first_rank
from foredraft.models.errors import ForedraftError
from foredraft.models.source import Source

log = logging.getLogger(__name__)

BY_TOKENS = "data.path (prompts)"
NO_ROOM = "too long for the answering server"
CHARACTERS_A_TOKEN = 4  # only for the time left


def answer_seed(seed: int, prompt: list[int]) -> int:
    return request_seed(seed, prompt_hash(prompt))


class _Begun(NamedTuple):
    shard: int
    answered: Iterator[tuple[Turn, list[int]]]
    dropped: Counter[str]


@dataclass
class DataStage:
    """What the stage will do. Making it reads every prompt, so a bad one is refused before any long work."""

    source: Source
    settings: DataSettings
    seed: int
    folder: Path  # where the answers go, and may be already
    taps: tuple[int, ...] = ()  # the states that training will need, to be kept while the target answers

    def __post_init__(self) -> None:
        self.mix, self.dropped = Mix(self.source, self.settings), Counter[str]()
        # The first release knew a file by its tokens, and its own prompts were all questions. Its folders stay so.
        self.by_tokens = BY_TOKENS in read_stamp(self.folder)
        self.given, digest = 0, hashlib.sha256()
        self.characters = Counter[int]()  # of the given prompts, by shard
        texts = self.mix.texts(self.dropped)
        for text in tqdm(texts, "checking", unit="prompt", delay=5, mininterval=5, disable=not first_rank()):
            self.characters[self.given // self.settings.batch_size] += len(text.prompt)
            self.given += 1
            known_as = encode_turns(self.source, [text])[0].prompt if self.by_tokens and text.answer is None else text
            digest.update(repr(known_as).encode())
        self.count = self.given + self.mix.own_prompts
        self.shards = -(-self.count // self.settings.batch_size)
        self.digest = digest.hexdigest()[:12] if self.given else None
        if not self.count:
            raise self._too_few(0, self.dropped)
        if self.mix.drops.firsts and first_rank():
            log.warning("Left out of %s: %s.%s", self._origin(), counted(self.dropped), self.mix.drops.describe())

    def stamp(self) -> dict[str, Any]:
        """All that the answers depend on. A file counts by its prompts, not by its name, and a server as the target."""
        data = {key: getattr(self.settings, key) for key in ("max_new_tokens", "temperature", "batch_size", "dtype")}
        template = hashlib.sha256(repr(encode_prompt(self.source, "?")).encode()).hexdigest()[:12]
        samples = self.mix.own_prompts or self.settings.temperature > 0
        return self.source.identity() | {
            "target.name (chat template)": template,
            "data.answers": sorted(self.settings.answerers),
            "data.limit or data.path (number of prompts)": self.count,
            BY_TOKENS if self.by_tokens else "data.path (texts)": self.digest,
            "data": data,
            "seed": self.seed if samples else None,
        }

    def write_shards(self, load: Callable[[], Verifier], rank: int = 0, ranks: int = 1) -> None:
        mine = range(rank, self.shards, ranks)
        missing = {shard for shard in mine if not shard_path(self.folder, shard).exists()}
        if not missing:
            return
        total, left = (sum(len(self._numbers(shard)) for shard in shards) for shards in (mine, missing))
        verifier, writer = load() if self.settings.local else None, self._state_writer()
        given, begun = self.mix.texts(Counter()), deque[_Begun]()
        with ExitStack() as cleanup:
            costs = {shard: self._cost(shard) for shard in mine}
            progress = cleanup.enter_context(closing(DataProgress(costs, missing, total, total - left)))
            if target := self._target(verifier, progress):
                cleanup.callback(target.close)
            for shard in range(max(missing) + 1):
                texts = list(islice(given, self.settings.batch_size))
                if shard in missing:
                    begun.append(self._begin(shard, encode_turns(self.source, texts), target, writer))
                if len(begun) > (target.ahead if target else 0):
                    self._write(begun.popleft(), progress, writer)
            while begun:
                self._write(begun.popleft(), progress, writer)

    def _target(self, verifier: Verifier | None, progress: DataProgress) -> Completes | None:
        if verifier:
            return LocalTarget(verifier, self.settings.batch_size, progress.advance)
        return Server(self.source, self.settings.server) if "target" in self.settings.answerers else None

    def _state_writer(self) -> StateWriter | None:
        """Each shard has an equal part of the room, so what is kept depends neither on ranks nor on interruptions."""
        room = self.settings.states_gb
        if not (self.settings.local and self.taps and room):
            return None
        log.info("Keeping up to data.states_gb=%g of the target's states on disk, for training", room)
        return StateWriter(self.folder, self.taps, self.source.sizes.hidden, room * 1e9 / self.shards)

    def _cost(self, shard: int) -> int:
        """About how many tokens the target reads and writes for a shard."""
        prompts = self.characters[shard] / CHARACTERS_A_TOKEN + sum(kind.cost for kind in self._kinds(shard).values())
        return round(prompts) + len(self._numbers(shard)) * self.settings.max_new_tokens

    def _kinds(self, shard: int) -> dict[int, Kind]:
        """Of the shard's prompts that the target writes itself, by their numbers."""
        own = [number - self.given for number in self._numbers(shard) if number >= self.given]
        return {
            number: kind_of(number, self.mix.own_prompts, QUESTIONS if self.by_tokens else VARIED) for number in own
        }

    def _numbers(self, shard: int) -> range:
        return range(self.count)[shard * self.settings.batch_size :][: self.settings.batch_size]

    def _begin(self, shard: int, turns: list[Turn], target: Completes | None, writer: StateWriter | None) -> _Begun:
        kinds, dropped = self._kinds(shard), Counter[str]()
        if len(turns) + len(kinds) != len(self._numbers(shard)):
            raise ForedraftError(f"{self._origin()} changed while it was being answered")
        kept = [(turn, turn.answer) for turn in turns if turn.answer is not None]
        if target is None:
            return _Begun(shard, iter(kept), dropped)
        asked = [turn for turn in turns if turn.answer is None]
        asked += [Turn(p, None, prompt_hash(p)) for p in write_prompts(self.source, target, kinds, self.seed, dropped)]
        limit = self.settings.max_new_tokens
        requests = [make_request(self.source, p, limit, answer_seed(self.seed, p), "a prompt") for p, _, _ in asked]
        sampling = DecodeSettings(mode="ar", temperature=self.settings.temperature)
        if isinstance(target, LocalTarget):
            answers = target.complete(requests, sampling, writer)
        else:
            answers = target.complete(requests, sampling)
        return _Begun(shard, chain(kept, ((asked[index], tokens) for index, tokens in answers)), dropped)

    def _write(self, begun: _Begun, progress: DataProgress, writer: StateWriter | None) -> None:
        samples, conversations, cut = [], [], Counter[str]()
        progress.answered += begun.dropped.total()
        for count, (turn, whole) in enumerate(begun.answered, start=1):
            answer = whole[: min(self.settings.max_new_tokens, self.source.context - len(turn.prompt))]
            progress.count_answer(count / len(self._numbers(begun.shard)))
            if reason := self._fault(turn, answer):
                begun.dropped[reason] += 1
                continue
            if len(answer) < len(whole) or (turn.answer is None and answer[-1] not in self.source.stop_tokens):
                cut["the answer reached its length limit"] += 1
            samples.append(Sample(turn.prompt, answer))
            conversations.append(turn.conversation)
        counts = {"dropped": begun.dropped, "cut": cut}
        delete_shards_states(self.folder, begun.shard)  # a run under other settings may have left them
        if writer:  # first, because the shard's file says that all is done
            writer.write(begun.shard)
        write_shard(shard_path(self.folder, begun.shard), samples, counts, conversations)
        progress.finish_shard()

    def _fault(self, turn: Turn, answer: list[int]) -> str | None:
        if turn.answer is None and not answer:
            return NO_ROOM
        if len(answer) < 2:
            return "the answer leaves nothing to draft"
        if turn.answer and not self.source.stop_tokens.isdisjoint(turn.answer[:-1]):
            return "the answer holds a stop token"
        return None

    def finish(self) -> None:
        folder, corpus = self.folder, Corpus(self.folder, self.shards)
        dropped = corpus.dropped + self.dropped
        if corpus.conversations < 2:
            if dropped[NO_ROOM]:  # or a server with a longer context would find nothing left to do
                for shard in range(self.shards):
                    shard_path(folder, shard).unlink()
            raise self._too_few(corpus.conversations, dropped)
        tokens = int(corpus.answer_lengths.sum())
        summary = {"kept": len(corpus), "answer_tokens": tokens, "cut": corpus.cut, "dropped": dropped}
        write_json(folder / "summary.json", {"foredraft_format": FORMAT_VERSION, "shards": self.shards, **summary})
        if self.settings.mix:
            log.info("%s", self.mix.describe())
        log.info("Kept %d prompts with %d answer tokens in %s", len(corpus), tokens, folder)
        log.info("Cut: %s. Dropped: %s.", counted(corpus.cut), counted(dropped))
        prompt, answer = (self.source.tokenizer.decode(part) for part in corpus[len(corpus) // 2])
        log.info("A sample, with the supervised span marked: %r >>> %r <<<", prompt[-300:], answer[:300])

    def _origin(self) -> str:
        if self.settings.path is not None:
            return f"data.path={self.settings.path}"
        return "data.mix" if self.settings.mix else "the target"

    def _too_few(self, count: int, dropped: Counter[str]) -> ForedraftError:
        return ForedraftError(
            f"{self._origin()} gave {count} usable prompts, and training needs 2. Dropped: {counted(dropped)}."
            + self.mix.drops.describe()
        )
