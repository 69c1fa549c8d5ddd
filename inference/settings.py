"""Settings under the keys `decode` and `eval`."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from foredraft.models.common.hardware import DTYPE_CHOICES
from foredraft.models.common.unset import by_target
from foredraft.models.errors import ForedraftError, require, require_at_least, require_choice

MODES = ("ar", "sd", "ssd")
FANOUTS = ("ranked", "drafter", "geometric", "uniform")
USUAL_K = 5  # what `auto` stands for where one number is needed
LONGEST_DRAFT = 32
LARGEST_TREE = 256
LARGEST_BUDGET = 4096
MOST_BRANCH_TOKENS = 2**16  # budget * nodes: as many outcomes are scored in a round of ssd, and tokens drafted
WIDEST_WAVE = 256  # one request's rows in a pass over branches. Their attention mask grows with the square
LARGEST_SWEEP = 4096


class Sampling(NamedTuple):
    """How a token is chosen from its logits. The default is greedy."""

    temperature: float = 0.0
    top_k: int | None = None
    top_p: float = 1.0


@dataclass
class DecodeSettings:
    mode: str = "auto"  # the fastest of ar, sd and ssd on this hardware
    k: int | str = "auto"  # depth of a draft; auto makes each chain as long as pays
    width: int = 1  # above 1, drafts are trees that keep this many nodes growing at each depth
    nodes: int | None = None  # tokens in a tree; null is k * width
    budget: int | str = 16  # outcomes drafted ahead in a round of ssd, or auto
    fanout: str = "ranked"
    fanout_rule: dict[str, Any] | None = None  # in place of fanout: {"_target_": "package.function", **arguments}
    glue: str = "carried"
    fallback: str = "auto"
    temperature: float = 0.0
    top_k: int | None = None
    top_p: float = 1.0
    sampler: str = "shared"
    cache_aware: float = 1.0  # Saguaro's C
    max_new_tokens: int = by_target(128)
    batch_size: int = 1
    dtype: str = "auto"  # what is fast on the device
    speculator_device: str | None = None  # null: the accelerator after the target's, or else the target's
    speculator_cores: int | None = None  # null: a quarter
    timeout: float = 10.0  # seconds that the verifier waits for a draft before it goes on alone
    service: Any = None  # under ssd, the address of a `foredraft serve`, or a list of its replicas
    service_keys: str | None = None  # a folder with service.key and verifier.key_secret
    service_timeout: float = 0.5  # like timeout, which is for a process of our own
    copy: bool = True  # whether drafts may copy from the text
    # For a chain's second, third, ... token: the least probability of being accepted at which it is drafted. k=auto
    # measures them. Not compared, so that a service batches verifiers that differ only here.
    cutoffs: list[float] | None = field(default=None, compare=False)
    # Likewise for a runner-up that joins the chain as a leaf, and is the draft's second, third, ... token.
    leaf_cutoffs: list[float] | None = None

    def __post_init__(self) -> None:
        require_choice("decode.mode", self.mode, "auto", *MODES)
        require_choice("decode.fanout", self.fanout, *FANOUTS)
        is_plugin = self.fanout_rule is None or isinstance(self.fanout_rule, dict)
        require(is_plugin, "decode.fanout_rule", self.fanout_rule, "a mapping with a _target_")
        require_choice("decode.glue", self.glue, "carried", "fresh")
        require_choice("decode.fallback", self.fallback, "auto", "redraft", "fast")
        require_choice("decode.sampler", self.sampler, "shared", "rejection")
        require_choice("decode.dtype", self.dtype, *DTYPE_CHOICES)
        for key, value, most in ("k", self.k, LONGEST_DRAFT), ("budget", self.budget, LARGEST_BUDGET):
            valid = value == "auto" or (isinstance(value, int) and 1 <= value <= most)
            require(valid, f"decode.{key}", value, f"auto, or at least 1 and at most {most}")
        require_at_least(1, "decode", width=self.width, top_k=self.top_k, batch_size=self.batch_size)
        require_at_least(1, "decode", max_new_tokens=self.max_new_tokens, speculator_cores=self.speculator_cores)
        require(0 <= self.temperature < math.inf, "decode.temperature", self.temperature, "0 or more")
        require(0 < self.top_p <= 1, "decode.top_p", self.top_p, "above 0 and at most 1")
        require(0 <= self.cache_aware <= 1, "decode.cache_aware", self.cache_aware, "from 0 to 1")
        for key, seconds in ("timeout", self.timeout), ("service_timeout", self.service_timeout):
            require(0 < seconds <= 86400, f"decode.{key}", seconds, "above 0 and at most 86400")
        if self.service is not None:
            self._check_service()
        self._check_tree()
        self._check_cutoffs()
        if self.cache_aware < 1 and not self.samples_drafts:
            raise ForedraftError(
                f"decode.cache_aware={self.cache_aware} needs sampled drafts: "
                "set decode.sampler=rejection, decode.temperature above 0 and decode.width=1"
            )

    def _check_service(self) -> None:
        named = len(self.replicas) > 0 and all(isinstance(address, str) for address in self.replicas)
        require(named, "decode.service", self.service, "HOST:PORT or ipc://PATH, or a list of those")
        require(self.budget != "auto", "decode.budget", "auto", "a number: decode.service cannot be timed from here")

    def _check_cutoffs(self) -> None:
        for key, cutoffs in ("decode.cutoffs", self.cutoffs), ("decode.leaf_cutoffs", self.leaf_cutoffs):
            if cutoffs is not None:
                valid = 0 < len(cutoffs) < LONGEST_DRAFT and all(0 <= cutoff <= 1 for cutoff in cutoffs)
                require(valid, key, cutoffs, f"1 to {LONGEST_DRAFT - 1} probabilities from 0 to 1")
        chain = self.cutoffs is None or (self.k != "auto" and self.width == 1)
        require(chain, "decode.cutoffs", self.cutoffs, "null, unless decode.k is a number and decode.width=1")
        leaves = self.leaf_cutoffs is None or (self.cutoffs is not None and self.service is None)
        require(leaves, "decode.leaf_cutoffs", self.leaf_cutoffs, "null without decode.cutoffs, and with a service")

    def _check_tree(self) -> None:
        if self.nodes is not None:
            # The best N nodes are among the best N of each depth, so a wider search finds the same tree.
            self.width = min(self.width, max(self.nodes, 2))
        widest = LARGEST_TREE // self.depth
        require(self.width <= widest, "decode.width", self.width, f"at most {widest} with decode.k={self.depth}")
        most = min(self.width + (self.depth - 1) * self.width**2, LARGEST_TREE)
        rule = f"from {self.depth} to {most} with decode.k={self.depth} and decode.width={self.width}"
        require(self.depth <= self.size <= most, "decode.nodes", self.size, rule)
        if self.budget != "auto":
            most = MOST_BRANCH_TOKENS // self.size
            rule = f"at most {most} with drafts of {self.size} tokens"
            require(int(self.budget) <= most, "decode.budget", self.budget, rule)

    @property
    def replicas(self) -> list[str]:
        return list(self.service) if isinstance(self.service, list | tuple) else [self.service]

    @property
    def depth(self) -> int:
        """K. Where calibration has not replaced `auto`, the usual one."""
        return USUAL_K if self.k == "auto" else int(self.k)

    def depth_within(self, block_size: int | None) -> int:
        """K for a drafter that drafts at most `block_size` tokens at once, or without one any number."""
        if block_size is None:
            return self.depth
        fits = self.k == "auto" or self.depth <= block_size
        require(fits, "decode.k", self.k, f"auto, or at most the {block_size} tokens of this drafter's block")
        return min(self.depth, block_size)

    @property
    def chooses_k(self) -> bool:
        """A tree keeps the usual depth."""
        return self.k == "auto" and self.width == 1 and self.nodes is None

    @property
    def drafter_alone(self) -> bool:
        """Whether drafts are what other runtimes make of the drafter: nothing copied, and all of one length."""
        return not self.copy and not self.cutoffs

    @property
    def size(self) -> int:
        return self.depth * self.width if self.nodes is None else self.nodes

    def wave(self, usual: int) -> int:
        """Branches drafted as one batch: the device's `usual` number, or fewer of a wide tree."""
        return min(usual, WIDEST_WAVE // self.width)

    @property
    def sampling(self) -> Sampling:
        """Of the requests that bring none of their own."""
        return Sampling(self.temperature, self.top_k, self.top_p)

    @property
    def shares_noise(self) -> bool:
        return self.temperature > 0 and self.sampler == "shared"

    @property
    def samples_drafts(self) -> bool:
        """Only a chain under rejection sampling is drawn at random. Any other draft is a fixed proposal."""
        return self.temperature > 0 and self.sampler == "rejection" and self.width == 1


@dataclass
class SweepSettings:
    """Values to try by replay, in every combination. An empty list keeps the value under `decode`."""

    k: list[int] = field(default_factory=list)
    budget: list[int] = field(default_factory=list)
    fanout: list[str] = field(default_factory=list)
    glue: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        points = math.prod(len(values) or 1 for values in (self.k, self.budget, self.fanout, self.glue))
        if points > LARGEST_SWEEP:
            raise ForedraftError(
                f"eval.sweep has {points} combinations: list fewer values, for at most {LARGEST_SWEEP}"
            )


@dataclass
class EvalSettings:
    path: str | None = None  # null: the built-in general prompts
    column: str | None = None
    split: str = "test"
    limit: int | None = None
    modes: list[str] = field(default_factory=lambda: list(MODES))
    batch_sizes: list[int] = field(default_factory=list)  # also run every mode at these
    verifier_share: bool = False  # also run ar and sd on just the cores that ssd's verifier has
    sweep: SweepSettings = field(default_factory=SweepSettings)

    def __post_init__(self) -> None:
        require(self.limit is None or 1 <= self.limit <= 10**9, "eval.limit", self.limit, "at least 1 and at most 10^9")
        known = 0 < len(self.modes) == len(set(self.modes) & set(MODES))
        require(known, "eval.modes", self.modes, f"some of {', '.join(MODES)}, each once")
        require(all(size >= 1 for size in self.batch_sizes), "eval.batch_sizes", self.batch_sizes, "at least 1")
