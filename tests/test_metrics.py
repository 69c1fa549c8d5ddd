import pytest

from foredraft.inference.evaluation import metrics
from foredraft.inference.evaluation.timeline import handoff
from foredraft.inference.messages import Answer, Request, Round, Span
from foredraft.inference.settings import DecodeSettings

ROUNDS = [Round([0, 0], 0, 0, None, 2), Round([0, 0], 2, 1, True, 2), Round([0, 0], 1, 0, False, 2)]


def answer(seconds):
    return Answer(0, Request([1], 7), list(range(7)), ROUNDS, True, seconds, seconds)


def test_each_figure_has_its_definition():
    figures = metrics.summarize([answer(1.0), answer(3.0)], DecodeSettings("ssd", 2), [answer(2.0), answer(6.0)])
    assert figures["tokens_per_round"] == 2.0
    assert figures["acceptance_by_position"] == {"cumulative": [2 / 3, 1 / 3], "conditional": [2 / 3, 1 / 2]}
    assert [(each["depth"], each["rate"]) for each in figures["acceptance_by_depth"]] == [(0, 0.5), (1, 0.5), (2, 1.0)]
    assert figures["hit_rate"] == 0.5
    assert [(each["k"], each["rate"]) for each in figures["hit_rate_by_k"]] == [(0, 1.0), (2, 0.0)]
    assert (figures["tokens_per_second"], figures["speedup"]) == (3.5, 2.0)
    assert figures["intervals"]["tokens_per_second"] == pytest.approx([7 / 3, 7])
    assert figures["intervals"]["speedup"] == pytest.approx([2, 2])  # paired by prompt


def test_an_answer_without_rounds_has_no_rates():
    figures = metrics.summarize([Answer(0, Request([1], 1), [4], [], True, 1.0)], DecodeSettings("ssd"), None)
    assert (figures["tokens_per_round"], figures["hit_rate"], figures["intervals"]) == (None, None, {})


def test_loops():
    assert metrics.loops([*range(40), *[1, 2, 3, 4, 5] * 10])
    assert not metrics.loops([*range(40), *range(10), *range(50, 90)])


def test_handoff_counts_hits_only():
    times = [("miss", 0, 5), ("verify", 5, 15), ("hit", 15, 16), ("verify", 16, 25)]
    assert handoff([Span("target", *each) for each in times]) == {"seconds": 1, "share": 0.1}


def test_a_round_counts_under_the_length_of_the_text_before_it():
    answer = Answer(0, Request([5] * 6, 20), rounds=[Round([0, 0], accepted, 0, None, 2) for accepted in (0, 3, 4, 1)])
    assert metrics.tokens_per_round_by_context([answer]) == [  # the rounds start after 7, 8, 12 and 17 tokens
        {"context": 8, "tokens_per_round": 2.5, "rounds": 2},
        {"context": 16, "tokens_per_round": 5, "rounds": 1},
        {"context": 32, "tokens_per_round": 2, "rounds": 1},
    ]
