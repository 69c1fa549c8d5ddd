"""What the shared drafter does next: hits at once, then misses, and guesses with the time that is left."""

import math
from collections.abc import Iterable
from dataclasses import replace
from itertools import accumulate, islice

import torch
from torch import Tensor

from foredraft.inference.messages import Draft, Verdict
from foredraft.inference.service.lanes import Lane, Track
from foredraft.inference.service.settings import ServeSettings
from foredraft.inference.settings import DecodeSettings
from foredraft.inference.speculator.branch_cache import BranchCache
from foredraft.models.drafter import Drafter

READ_AT_ONCE = 2048  # tokens


class Cap:
    """The cap on budgets halves for every 8 verdicts that come before their guesses are drafted, and doubles for
    every 32 that come after. So it settles where one in five is early."""

    def __init__(self, most: int) -> None:
        self.most, self.top = most, math.log2(most)
        self.level = self.top

    def note(self, early: bool) -> None:
        self.level = min(max(self.level + (-1 / 8 if early else 1 / 32), 0), self.top)

    @property
    def budget(self) -> int:
        """A power of two, so that few shapes occur."""
        return 2 ** int(self.level) if self.level < self.top else self.most


class Scheduler:
    """Guesses have a lane of their own, so that a miss can overtake them between any two passes."""

    def __init__(self, drafter: Drafter, settings: ServeSettings) -> None:
        self.settings, self.urgent, self.guessing = settings, Lane(drafter), Lane(drafter)
        self.crowded = False  # a verifier that is alone gets the rounds that a process of its own would give it
        self._cap = Cap(settings.budget)
        # Queues, oldest first.
        self.waiting: dict[Track, Verdict] = {}
        self.fast: set[Track] = set()  # those that prefer an n-gram draft to waiting
        self.unguessed: dict[Track, None] = {}
        self.answered: list[Track] = []
        self.job: BranchCache | None = None  # the guesses being drafted,
        self.members: set[Track] = set()  # and for whom
        self.batch: list[Track] = []  # those in the latest pass

    @property
    def busy(self) -> bool:
        return bool(self.waiting or self.unguessed or self.job)

    @property
    def shrinking(self) -> bool:
        return self.settings.shrink and self.crowded

    @property
    def cap(self) -> int:
        return self._cap.budget if self.shrinking else self.settings.budget

    @torch.inference_mode()
    def warm_up(self, settings: DecodeSettings) -> None:
        """Pay what only the first passes cost, before a verifier's deadline runs."""
        track = Track(b"", settings, self.urgent.empty_row(4))
        width = len(self.urgent.drafter.taps) * self.urgent.runner.cache.sizes.hidden
        self.ask({track: Verdict(0, 0, 0, [0, 0], torch.zeros(1, width))}, fast=False)
        while self.busy:
            self.work()
        self.answered, self.batch = [], []

    def ask(self, verdicts: dict[Track, Verdict], fast: bool) -> None:
        for track in verdicts:
            if self.shrinking and track.text:
                self._cap.note(early=track in self.unguessed or track in self.members)
        self.waiting |= verdicts
        if fast:
            self.fast.update(verdicts)
        self._look_up(verdicts)

    def forget(self, track: Track) -> None:
        self.waiting.pop(track, None)
        self.unguessed.pop(track, None)
        self.fast.discard(track)
        self._leave(track)

    def work(self) -> str:
        """One batch of misses, or one pass towards guesses. Says which."""
        if missed := [track for track in self.waiting if self._missed(track)]:
            # Under load a hit that is not drafted yet rides along, or a stream of misses would keep it waiting.
            self._redraft(self._batch(self.waiting if self.shrinking else missed))
            return "redraft"
        if self.job is None:
            self._guess(self._batch(self.unguessed))
            return "glue"
        job, self.batch = self.job, list(self.members)
        if self.settings.shrink and self.members and self.members <= self.waiting.keys():
            found = job.look_up([self.waiting[track] for track in self.batch])  # drops all other branches
            for track in self.batch:
                self._send(track, *found[self._hear(track)], hit=True)
        else:
            job.step()
            if job.full:
                self.job, self.members = None, set()
            self._look_up([track for track in self.batch if track in self.waiting])
        return "branches"

    def _missed(self, track: Track) -> bool:
        if track in self.unguessed:
            return self.shrinking
        return track.ahead is None or track.ahead.place(self.waiting[track]) is None

    def _look_up(self, tracks: Iterable[Track]) -> None:
        """Answer those that need no pass of the drafter."""
        for track in tracks:
            if track.ahead is None:
                continue
            verdict = self.waiting[track]
            place = track.ahead.place(verdict)
            if place and track.ahead.drafted(place[1]):
                self._send(track, *track.ahead.look_up([verdict])[self._hear(track)], hit=True)
            elif not place and track in self.fast:
                self._hear(track)
                self._send(track, track.text.draft(track.settings), None, hit=False)

    def _batch(self, due: Iterable[Track]) -> list[Track]:
        """The oldest, and those that draft in the same way."""
        settings = next(iter(due)).settings
        alike = (t for t in due if t.settings == settings and t.settings.drafter_alone == settings.drafter_alone)
        self.batch = list(islice(alike, self.settings.batch))
        return self.batch

    def _redraft(self, tracks: list[Track]) -> None:
        # Long prompts take turns, or everyone would wait for all of them.
        before = accumulate((len(self.waiting[track].tokens) for track in tracks), initial=0)
        self.batch = tracks = [track for track, read in zip(tracks, before, strict=False) if read < READ_AT_ONCE]
        joins = [not track.text for track in tracks]
        requests = [self._hear(track) for track in tracks]
        self.urgent.load(tracks, tracks[0].settings)
        found = self.urgent.redraft(list(range(len(tracks))))
        for track, request, join in zip(tracks, requests, joins, strict=True):
            self._send(track, *found[request], hit=None if join else False)

    def _guess(self, tracks: list[Track]) -> None:
        settings = tracks[0].settings
        self.guessing.load(tracks, replace(settings, budget=min(int(settings.budget), self.cap)))
        self.job, self.members = self.guessing.guess(), set(tracks)
        for track in tracks:
            del self.unguessed[track]
            track.ahead = self.job
        self._look_up([track for track in tracks if track in self.waiting])

    def _hear(self, track: Track) -> int:
        track.hear(self.waiting.pop(track))
        return track.verdict.request

    def _send(self, track: Track, draft: Draft, states: Tensor | None, hit: bool | None) -> None:
        track.sent, track.states, track.ahead = draft._replace(hit=hit), states, None
        self.fast.discard(track)
        self.unguessed[track] = None
        self.answered.append(track)
        if self.settings.shrink:
            self._leave(track)

    def _leave(self, track: Track) -> None:
        self.members.discard(track)
        if not self.members:
            self.job = None
