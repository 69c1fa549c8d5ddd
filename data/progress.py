"""The data stage's progress. It counts the tokens that the target works through, since prompts differ in cost."""

from collections.abc import Iterable

from foredraft.models.common.progress import progress

BAR = "{l_bar}{bar}| [{elapsed}<{remaining}, {rate_noinv_fmt}{postfix}]"


class DataProgress:
    """A bar over the shards' estimated costs, in tokens."""

    def __init__(self, costs: dict[int, int], missing: Iterable[int], prompts: int, answered: int) -> None:
        """`costs` has the shards of this rank, which hold `prompts`. Of those, an earlier run has `answered` some."""
        self.costs, self.prompts, self.answered = costs, prompts, answered
        self.waiting = sorted(missing, reverse=True)
        self.finished = sum(costs.values()) - sum(costs[shard] for shard in self.waiting)
        self.bar = progress("data", sum(costs.values()), "token", self.finished, bar_format=BAR, smoothing=0)
        self.read = 0  # tokens of the shard under way

    def advance(self, tokens: int) -> None:
        self.read += tokens
        self._show(self.read / self.costs[self.waiting[-1]])

    def count_answer(self, fraction: float) -> None:
        """`fraction` is how much of its shard has been answered."""
        self.answered += 1
        self.bar.set_postfix_str(f"{self.answered}/{self.prompts} prompts answered", refresh=False)
        self._show(fraction)

    def finish_shard(self) -> None:
        self._show(1)
        self.finished += self.costs[self.waiting.pop()]
        self.read = 0

    def close(self) -> None:
        self.bar.close()

    def _show(self, fraction: float) -> None:
        reached = self.finished + int(min(fraction, 1) * self.costs[self.waiting[-1]])
        self.bar.update(max(reached - self.bar.n, 0))
