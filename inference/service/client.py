"""The verifier's handle on a service. Whatever the service does, `propose` returns by its deadline."""

import logging
import math
from contextlib import suppress
from dataclasses import dataclass, field
from random import Random
from time import monotonic
from typing import Any

import torch
from torch import Tensor

from foredraft.inference.messages import NO_DRAFT, Draft, Span, Verdict
from foredraft.inference.service import protocol
from foredraft.inference.service.access import guarded_address
from foredraft.inference.service.link import Keys, Link
from foredraft.inference.service.protocol import Refused, expect
from foredraft.inference.settings import DecodeSettings
from foredraft.inference.speculator.interface import DrafterSpec, ProfileSource
from foredraft.inference.speculator.lookup import Lookup
from foredraft.inference.transport.encoding import ALIGNMENT
from foredraft.models.errors import ForedraftError
from foredraft.models.formats.checkpoint import Checkpoint, LanguageModelCheckpoint
from foredraft.models.source import Source

log = logging.getLogger(__name__)

SECONDS_A_TOKEN = 0.001  # added to the deadline, because a long text is slow without hanging
FIRST_PAUSE, LONGEST_PAUSE = 0.05, 5.0  # after every replica has failed; it doubles
TRUSTED = 32  # rounds in a row, after which earlier failures no longer count
MISTAKES = ("keys", "mismatch", "settings")  # the user's, so at first contact they are errors


@dataclass
class History:
    """A request's text and taps so far: what a service needs to take it up in the middle."""

    text: Lookup = field(default_factory=Lookup)
    taps: list[Tensor] = field(default_factory=list)


class ServiceSpeculator:
    """Needs no drafter's weights. Without a `checkpoint` it takes the drafter of the first replica that answers."""

    def __init__(
        self, settings: DecodeSettings, target: Source, checkpoint: Checkpoint | LanguageModelCheckpoint | None = None
    ) -> None:
        keys = settings.service_keys
        self.replicas = [guarded_address(a, "decode.service", keys, "decode.service_keys") for a in settings.replicas]
        Random().shuffle(self.replicas)  # spreads a fleet
        self.keys = None if keys is None else Keys.read(keys)
        self.target = target
        self.taps = checkpoint.taps if checkpoint else None
        self.digest = checkpoint.digest if checkpoint else None
        self.vocabulary: Tensor | None = None
        self.given = settings  # the user's, in which `auto` is not yet chosen
        self.spans: list[Span] = []  # stays empty: the service has another clock
        self.lost = 0  # rounds of a request that had no draft from the service
        # For one run.
        self.settings = settings
        self.rows = self.slots = 1
        self.fast_from: int | None = None
        self.histories: dict[int, History] = {}
        # For one session.
        self.link: Link | None = None
        self.greeted = False  # a hello has been sent,
        self.welcome: dict[str, Any] | None = None  # and this is the reply
        self.joined: set[int] = set()  # the requests that the service holds
        # For backing off.
        self.failures = 0
        self.streak = 0  # rounds since the last failure
        self.retry_at = 0.0
        self.warned: set[str] = set()  # of these causes, at these replicas
        self.warned_of_rule = False

    def connect(self, settings: DecodeSettings) -> None:
        """Learn the drafter's taps and vocabulary. A service that is away is no error, but a wrong one is."""
        self._start(settings, 1, 1, None)
        self._handshake(blocking=True, strict=True)
        longest = self.welcome.get("longest_draft") if self.welcome else None
        self.end()
        self.given.depth_within(longest)

    def prepare(self, settings: DecodeSettings, profile: ProfileSource | None = None) -> DrafterSpec:
        """The service uses its own drafter's profile."""
        if self.taps is None:  # it has been away so far
            self.connect(settings)
        return self.taps or (), self.vocabulary

    def begin(self, settings: DecodeSettings, rows: int, slots: int, fast_from: int | None) -> None:
        self._start(settings, rows, slots, 1 if settings.fallback == "fast" else fast_from)
        if self.taps is not None:  # or else the verifier does not know which to send
            self._handshake(blocking=True)

    def _start(self, settings: DecodeSettings, rows: int, slots: int, fast_from: int | None) -> None:
        self.end()
        if self.link and self.link.events.poll(0):  # it ended between two runs
            self.close()
        self.settings, self.fast_from = settings, fast_from
        self.rows, self.slots = rows, slots
        if settings.fanout_rule is not None and not self.warned_of_rule:
            self.warned_of_rule = True
            log.warning("Your fan-out rule is not sent to decode.service. To use it, set it on `foredraft serve`.")

    def end(self) -> None:
        if self.link and self.welcome:
            with suppress(Refused):
                self.link.send("bye", session=self.welcome["session"])
        elif self.link and self.greeted:
            self.close()
        self._forget_session()
        self.histories = {}

    def close(self) -> None:
        if self.link:
            self.link.close()
        self.link = None
        self._forget_session()

    def _forget_session(self) -> None:
        self.greeted = False
        self.welcome = None
        self.joined = set()

    def propose(self, verdicts: list[Verdict]) -> list[Draft]:
        # A copy, because a view would keep the taps of all rows and rejected nodes, on the verifier's device.
        verdicts = [verdict._replace(taps=verdict.taps.to("cpu", copy=True)) for verdict in verdicts]
        self.histories = {verdict.request: self.histories.get(verdict.request) or History() for verdict in verdicts}
        for verdict in verdicts:
            self.histories[verdict.request].text.extend(verdict.tokens)
            self.histories[verdict.request].taps.append(verdict.taps)
        if self.welcome is None and self.taps is not None:
            self._handshake(blocking=False)
        drafts: dict[int, Draft] = {}
        if self.link and self.welcome:
            try:
                drafts = self._exchange(self.link, self.welcome, verdicts)
            except Refused as refusal:
                self._give_up(refusal)
        self.lost += len(verdicts) - len(drafts)
        return [drafts.get(request, NO_DRAFT) for request in self.histories]

    def _exchange(self, link: Link, welcome: dict[str, Any], verdicts: list[Verdict]) -> dict[int, Draft]:
        sent = self._within_limits(welcome, verdicts)
        if not sent:
            return {}
        fast = self.fast_from is not None and len(verdicts) >= self.fast_from
        written = [protocol.write_verdict(verdict, welcome) for verdict in sent]
        link.send("verdicts", session=welcome["session"], verdicts=written, fast=fast)
        self.joined = {verdict.request for verdict in sent}
        deadline = self.settings.service_timeout + SECONDS_A_TOKEN * sum(len(verdict.tokens) for verdict in sent)
        if (reply := link.receive("drafts", deadline)) is None:
            raise Refused("slow", f"it gave no draft in decode.service_timeout={self.settings.service_timeout:g} s")
        values = protocol.field(reply, "drafts", list)
        expect(len(values) == len(sent), "a draft for each verdict")
        sizes = self.target.sizes.vocabulary, 0 if self.vocabulary is None else len(self.vocabulary)
        drafts = {v.request: protocol.read_draft(d, self.settings, *sizes) for v, d in zip(sent, values, strict=True)}
        self.streak += 1
        if self.failures and self.streak >= TRUSTED:
            self.failures, self.warned = 0, set()
        return drafts

    def _within_limits(self, welcome: dict[str, Any], verdicts: list[Verdict]) -> list[Verdict]:
        """What to send. A request that the service does not hold goes whole, in the first message that has room."""
        sent: list[Verdict] = []
        taps = verdicts[0].taps
        # Generous sizes in JSON: 8 bytes a token, 192 a verdict, and 256 for the rest.
        token_bytes = taps.shape[1] * taps.itemsize + 8
        overhead = math.ceil((192 + ALIGNMENT) / token_bytes)  # in tokens, like `most` and `left`
        left = most = min((welcome["message_bytes"] - 256) // token_bytes, protocol.LONGEST_JSON // 16)
        for verdict in sorted(verdicts, key=lambda verdict: verdict.request not in self.joined):
            history, joined = self.histories[verdict.request], verdict.request in self.joined
            tokens = verdict.tokens if joined else history.text.tokens
            if len(history.text) > welcome["slots"]:
                self._warn("context", f"a request is longer than its serve.context={welcome['slots']}")
            elif len(tokens) + overhead > most:
                self._warn("size", f"a request's taps exceed its serve.message_mb={welcome['message_bytes'] / 1e6:g}")
            elif len(tokens) + overhead <= left:
                left -= len(tokens) + overhead
                if not joined:
                    verdict = verdict._replace(node=0, tokens=tokens, taps=torch.cat(history.taps))
                sent.append(verdict)
        return sent

    def _handshake(self, blocking: bool, strict: bool = False) -> None:
        """Move the handshake on. If `blocking`, wait for each replica once. If `strict`, raise the user's mistakes."""
        for _ in self.replicas:
            if self.link is None and monotonic() < self.retry_at:
                return
            try:
                self._greet(self.settings.service_timeout if blocking else 0)
                return
            except Refused as refusal:
                if strict and refusal.cause in MISTAKES:
                    self.close()
                    raise ForedraftError(f"decode.service={self.replicas[0]} cannot be used: {refusal}") from None
                self._give_up(refusal)

    def _greet(self, wait: float) -> None:
        self.link = link = self.link or Link(self.replicas[0], self.keys)
        if not self.greeted:
            link.send(
                "hello",
                target=self.target.fingerprint,
                settings=protocol.write_settings(self.settings),
                taps=self.taps,
                drafter=self.digest,
                vocabulary=self.vocabulary is None,
                rows=self.rows,
                slots=self.slots,
            )
            self.greeted = True
        if (welcome := link.receive("welcome", wait)) is None:
            if wait or monotonic() > link.sent + self.settings.service_timeout:
                raise Refused(
                    "slow", f"it gave no answer in decode.service_timeout={self.settings.service_timeout:g} s"
                )
            return
        protocol.field(welcome, "session", str)
        for name in "slots", "message_bytes":
            protocol.integer(welcome.get(name), 1, 2**31, name)
        protocol.field(welcome, "longest_draft", int, protocol.NOTHING)
        expect(self.digest in (None, protocol.field(welcome, "drafter", str)), "the drafter that was asked for")
        if self.vocabulary is None:
            taps, vocabulary = protocol.read_drafter(welcome, self.target)
            expect(self.taps in (None, taps), "the taps that were asked for")
            self.taps, self.vocabulary, self.digest = taps, vocabulary, welcome["drafter"]
        if self.failures and not self.streak:
            log.info("Joined the service at %s", self.replicas[0])
        self.welcome = welcome

    def _give_up(self, refusal: Refused) -> None:
        self._warn(refusal.cause, str(refusal))
        self.close()
        self.replicas.append(self.replicas.pop(0))
        self.failures += 1
        self.streak = 0
        laps, within_lap = divmod(self.failures, len(self.replicas))
        pause = 0 if within_lap else FIRST_PAUSE * 2 ** min(laps - 1, 10)
        self.retry_at = monotonic() + min(pause, LONGEST_PAUSE)

    def _warn(self, cause: str, text: str) -> None:
        if (key := f"{self.replicas[0]} {cause}") not in self.warned:
            self.warned.add(key)
            log.warning("Going on without the service at %s: %s.", self.replicas[0], text)
