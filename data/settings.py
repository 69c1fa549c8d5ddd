"""Settings under the key `data`."""

import math
import re
from dataclasses import dataclass, field
from typing import ClassVar

from foredraft.models.common.hardware import DTYPE_CHOICES
from foredraft.models.common.unset import by_target, follows_target
from foredraft.models.errors import ForedraftError, require, require_at_least, require_choice

KEY_VARIABLE = "FOREDRAFT_SERVER_KEY"
ANSWERS = ("target", "file")
NEW_TOKENS = 128  # the limit of a small target's answers


@dataclass
class ServerSettings:
    section: ClassVar[str] = "data.server"

    url: str | None = None  # an OpenAI-compatible server that runs the target; null runs it here
    model: str | None = None  # null: the served model that has the target's name
    concurrency: int = 64
    retries: int = 90  # about ten minutes of the client's pauses, in which a large model's server can restart
    timeout: float = 600.0  # seconds for one answer

    def __post_init__(self) -> None:
        # Settings are stored with a run, so one that may hold a secret is refused, and not repeated.
        if self.url is not None and not re.fullmatch(r"https?://[^\s@?#/]+(/[^\s@?#]*)?", self.url):
            raise ForedraftError(f"{self.section}.url must be like http://HOST:PORT/v1; a key goes in ${KEY_VARIABLE}")
        require_at_least(1, self.section, concurrency=self.concurrency)
        require_at_least(0, self.section, retries=self.retries)
        require(0 < self.timeout < math.inf, f"{self.section}.timeout", self.timeout, "above 0")


@dataclass
class Part:
    """One source of a mix. A null `column`, `split` or `answers` takes the value under `data`."""

    path: str | None = None  # null: the target's own prompts
    weight: float = 1.0
    column: str | None = None
    split: str | None = None
    answers: str | None = None


@dataclass
class DataSettings:
    path: str | None = None  # file, folder, hub id or finished data folder; null: the target writes the prompts
    column: str | None = None
    split: str = "train"
    limit: int | None = None  # null: all of `path`, or as many of the target's own prompts as suit its size
    folder: str | None = None  # where the answers go, so that runs can share them; null is OUT/data
    max_new_tokens: int | None = None  # null: the target's answers get what suits it, and the file's own stay whole
    temperature: float = by_target(0.0)
    top_k: int = by_target(0)  # 0 is no limit
    top_p: float = by_target(1.0)
    batch_size: int = 256
    dtype: str = "auto"  # what is fast on the device, or what a stored run began with
    states_gb: float = by_target(4.0)  # disk for the target's states as it answers, which saves training a pass
    answers: str = "target"  # or "file", to keep the file's own
    turns: str | None = None  # "all" or "last" assistant turns; null: the file's all, the target's last and calls
    mix: list[Part] = field(default_factory=list)  # in place of `path`
    server: ServerSettings = field(default_factory=ServerSettings)

    def __post_init__(self) -> None:
        require_at_least(2, "data", limit=self.limit, max_new_tokens=self.max_new_tokens)
        require_at_least(1, "data", batch_size=self.batch_size)
        require_at_least(0, "data", states_gb=self.states_gb, top_k=self.top_k)
        require(0 <= self.temperature < math.inf, "data.temperature", self.temperature, "0 or more")
        require(0 < self.top_p <= 1, "data.top_p", self.top_p, "above 0 and at most 1")
        require_choice("data.dtype", self.dtype, *DTYPE_CHOICES)
        require_choice("data.answers", self.answers, *ANSWERS)
        if self.turns is not None:
            require_choice("data.turns", self.turns, "all", "last")
        require(self.path is None or not self.mix, "data.path", self.path, "null beside data.mix: list it there")
        for key, part in self.parts.items():
            require(0 < part.weight < math.inf, f"{key}.weight", part.weight, "above 0")
            require_choice(f"{key}.answers", str(part.answers), *ANSWERS)
            require(
                part.path is not None or part.answers == "target", f"{key}.answers", "file", "target without a path"
            )

    @property
    def parts(self) -> dict[str, Part]:
        """Every source, filled in, by the key that it stands under."""
        if not self.mix:
            return {"data": self._filled(Part(self.path))}
        return {f"data.mix[{index}]": self._filled(part) for index, part in enumerate(self.mix)}

    def _filled(self, part: Part) -> Part:
        column, split = part.column or self.column, part.split or self.split
        return Part(part.path, part.weight, column, split, part.answers or self.answers)

    @property
    def new_tokens(self) -> int:
        """The limit of an answer that the target writes."""
        return self.max_new_tokens or NEW_TOKENS

    @property
    def file_tokens(self) -> int | None:
        """The limit of a file's answer. No default cuts those."""
        return None if follows_target(self.max_new_tokens) else self.max_new_tokens

    @property
    def self_written(self) -> bool:
        """Whether the target writes some of the prompts."""
        return any(part.path is None for part in self.parts.values())

    @property
    def answerers(self) -> set[str]:
        return {str(part.answers) for part in self.parts.values()}

    @property
    def local(self) -> bool:
        """Whether the stage loads the target."""
        return self.server.url is None and "target" in self.answerers

    @property
    def origin(self) -> str:
        """Where the prompts come from, for messages."""
        if self.path is not None:
            return f"data.path={self.path}"
        return "data.mix" if self.mix else "the target"
