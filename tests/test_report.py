import csv
import re
from dataclasses import asdict
from html import unescape
from html.parser import HTMLParser
from xml.etree import ElementTree

import matplotlib
import pytest

from foredraft.inference.evaluation import metrics
from foredraft.inference.evaluation.report.conclusion import conclusion, format_results
from foredraft.inference.evaluation.report.evaluation_tables import evaluation_tables
from foredraft.inference.evaluation.report.pages import render_report
from foredraft.inference.evaluation.report.result_files import ResultFiles
from foredraft.inference.messages import Answer, Request, Round
from foredraft.inference.settings import DecodeSettings, EvalSettings

ROUNDS = [
    Round([0] * 3, 2, 0, None, 3),
    Round([0] * 3, 0, 3, True, 3),
    Round([0] * 3, 1, 0, False, 3),
    Round([0] * 3, 3, 2, True, 3),
]
HARDWARE = {"ar": "2 cores of Z80", "sd": "2 cores of Z80", "ssd": "1 core of Z80 + 1 core of Z80"}
SPANS = [
    ("target", "miss", 0, 4),
    ("drafter", "draft", 0, 4),
    ("target", "verify", 4, 20),
    ("drafter", "glue", 4, 8),
    ("drafter", "branches", 8, 16),
    ("target", "hit", 20, 20.1),
    ("target", "verify", 20.1, 36),
]


def measured(speeds, prompts=2, rounds=ROUNDS):
    """Through the real metrics, so that the keys cannot drift. Every other prompt is 20% slower or faster."""
    tokens = [0] * (1 + sum(each.accepted + 1 for each in rounds))
    answers = {}
    for mode, speed in speeds.items():
        times = [len(tokens) / speed * scale for scale in ([1] if prompts == 1 else [0.8, 1.2])]
        answers[mode] = [Answer(0, Request([0], 128), tokens, rounds, True, time, time) for time in times]
    return {
        mode: metrics.summarize(found, DecodeSettings(mode, k=3), answers.get("ar")) for mode, found in answers.items()
    }


def evaluation(speeds=None, prompts=2, rounds=ROUNDS, **extra):
    modes = measured(speeds or {"ar": 100, "sd": 150, "ssd": 200}, prompts, rounds)
    settings = {"hardware": HARDWARE, "seed": 0, "decode": asdict(DecodeSettings(k=3)), "eval": asdict(EvalSettings())}
    settings |= {"dtype": "float32", "held_out": False}
    return {
        "prompts": prompts,
        "target": "some/target",
        "checkpoint": "out/drafter",
        "setup_seconds": 12.34,
        "modes": modes,
        "categories": {},
        "without_loops": {"prompts": prompts, "modes": modes},
        "verifier_share": {},
        "batch_sizes": [],
        "timeline": [],
        "handoff": None,
        "speculator_lost": False,
        "sweep": [],
        "versions": {"torch": "2.99"},
        "settings": settings,
    } | extra


def full():
    return evaluation(
        categories={"maths": {"prompts": 1, "modes": measured({"ar": 50, "ssd": 125}, 1)}},
        without_loops={"prompts": 1, "modes": measured({"ar": 100, "sd": 110}, 1)},
        verifier_share=measured({"ssd": 200, "ar": 40}, 1),
        batch_sizes=[{"batch_size": size, "modes": measured({"ar": 100 * size, "ssd": 300}, 1)} for size in (1, 4)],
        timeline=[dict(zip(("side", "work", "start", "end"), span, strict=True)) for span in SPANS],
        handoff={"seconds": 0.00012, "share": 0.007},
        sweep=[
            {"mode": "ssd", "k": k, "budget": budget, "fanout": "ranked", "glue": "carried"}
            | {"tokens_per_round": k / 2, "hit_rate": budget / 20, "projected_speedup": k / 4}
            for k in (3, 5)
            for budget in (4, 16)
        ]
        + [{"mode": "sd", "k": k, "tokens_per_round": k / 2, "projected_speedup": k / 5} for k in (3, 5)],
    )


def html(results):
    return render_report(results).html


def lines(results):
    return [" ".join(line.split()) for line in format_results(results).splitlines()]


def words(page):
    return " ".join(unescape(re.sub(r"<[^>]*>", " ", page)).split())


def section(page, name):
    return words(re.search(rf'id="{name}">(.*?)</section>', page, re.S)[1])


@pytest.fixture(scope="module")
def report():
    return render_report(full())


@pytest.fixture(scope="module")
def page(report):
    return report.html


def test_main_table_has_figures_intervals_and_hardware():
    text = lines(evaluation())
    assert "ar 100.0 [83.3, 125.0]" in text
    assert "ssd 200.0 [166.7, 250.0] 2.00x [2.00, 2.00] 2.50 [2.50, 2.50] 0.67 [0.67, 0.67] 0.00 0.0%" in text
    assert not re.search("Nothing|Warning|loop|category|Sweep", " ".join(text))
    page = words(html(evaluation()))
    assert "ssd 3 3.0 16 1 core of Z80 + 1 core of Z80" in page
    assert page.count("acceptance length") == 1
    assert "Loading and compiling took 12.3 s, which the speeds leave out." in page


@pytest.mark.parametrize(
    ("name", "row"),
    [
        ("categories", "maths 1 ar 50.0"),
        ("without_loops", "sd 110.0 1.10x 2.50"),
        ("verifier_share", "ssd 200.0 5.00x 2.50 0.67"),
        ("batch_sizes", "ssd 300.0 0.75x 2.50 0.67 0.00 0.0% 0.0033 3 16"),
        ("sweep", "ssd 5 16 ranked carried 1.25x 2.50 0.80"),
        ("sweep", "sd 5 1.00x 2.50"),
    ],
)
def test_the_page_has_all_tables_and_the_text_those_that_were_asked_for(page, name, row):
    assert (row in lines(full())) == (name not in ("categories", "without_loops"))
    assert row in section(page, name)


ELSEWHERE = {"k": 3, "tokens_per_round": 1.7, "projected_speedup": 1.3}


@pytest.mark.parametrize(
    ("results", "sentence"),
    [
        (evaluation(), "Measured on the built-in general prompts: 2 prompts"),
        (evaluation({"ssd": 120, "sd": 150, "ar": 100}), "The best mode is sd: 1.50x the speed of plain decoding"),
        (evaluation({"ar": 100, "sd": 90, "ssd": 95}), "Nothing beats plain decoding (ar) here: ssd comes closest"),
        (
            evaluation(other_runtimes=ELSEWHERE),
            "a fixed K=3, expect 1.70 tokens a round, and 1.30x",
        ),
        (evaluation(other_runtimes=ELSEWHERE | {"projected_speedup": 0.9}), "and no gain (0.90x)"),
        (evaluation(validation={"init_speedup": 1.5, "projected_speedup": 1.51}), "no better than its init"),
    ],
    ids=range(6),
)
def test_the_text_ends_and_the_page_starts_with_the_conclusion(results, sentence):
    said = conclusion(results)
    assert sentence in " ".join(said) and lines(results)[-len(said) :] == said
    assert section(html(results), "conclusion") == " ".join(said)


def test_an_adapted_drafter_that_gained_is_not_doubted():
    assert len(conclusion(evaluation(validation={"init_speedup": 1.5, "projected_speedup": 1.6}))) == 2


def test_a_target_on_a_slower_path_than_the_drafter_is_pointed_out():
    said = [" ".join(lines(evaluation(target_path=path))) for path in ("fused", "transformers")]
    assert ["slower path than the drafter (transformers)" in text for text in said] == [False, True]


def test_a_lost_speculator_is_warned_of():
    results = evaluation({"ssd": 10}, rounds=[], speculator_lost=True)
    for shown in format_results(results), html(results):
        assert "the ssd figures include rounds decoded without it" in shown


def test_plots_say_what_they_show(page):
    assert page.count("<svg") == 7
    assert "miss draft verify glue branches hit verify" in section(page, "timeline")
    assert "waits 0.12 ms for its draft, 0.7% of the round" in section(page, "timeline")
    assert "100.0 150.0 200.0" in section(page, "speed")
    assert "ssd, K=3 ssd, K=5" in section(page, "sweep")


def test_page_is_self_contained(page):
    tags = []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.feed(page)
    assert "script" not in {tag for tag, _ in tags}
    links = {value for _, found in tags for key, value in found.items() if key.endswith(("href", "src"))}
    links |= set(re.findall(r"url\((.*?)\)", page))
    assert links - {f"#{found['id']}" for _, found in tags if "id" in found} == {"data:,"}


@pytest.mark.parametrize(
    ("results", "row", "plots"),
    [
        (evaluation({"ar": 100}, checkpoint=None), "ar 100.0 [83.3, 125.0]", 1),
        (evaluation({"sd": 150}, prompts=1), "sd 150.0 2.50", 3),
        (evaluation(prompts=1, rounds=[]), "ssd 200.0 2.00x n/a n/a", 1),
        (evaluation({"ar": 100}, without_loops={"prompts": 0, "modes": {}}), "easy to draft: 2 of 2.", 1),
    ],
    ids=["only ar", "only sd on one prompt", "no rounds", "every answer loops"],
)
def test_thin_results(results, row, plots):
    page = html(results)
    assert row in " ".join(lines(results)) or "easy to draft" in row
    assert row in words(page)
    assert page.count("<svg") == plots
    assert not re.search(r"\b(None|nan)\b", words(page))


def test_users_text_stays_text():
    names = ["007", "1e3", r"$\frac$", "<b>bold</b>", "{{ 6 * 7 }}", "数学", "a\x1b[2J\nb\udc80"]
    group = {"prompts": 1, "modes": measured({"ar": 100}, 1)}
    results = evaluation({"ar": 100}, categories=dict.fromkeys(names, group), target=names[-1], checkpoint=names[3])
    page = html(results)
    for name in [*names[:-1], r"a\x1b[2J\nb\udc80"]:
        assert f"{name} 1 ar 100.0" in section(page, "categories")
    assert "<b>bold" not in page
    assert b"\x1b" not in (page + format_results(results)).encode()
    results["settings"]["eval"]["path"] = names[-1] + names[3]
    assert "\x1b" not in format_results(results) and "<b>bold" not in html(results)


def csv_rows(table):
    return list(csv.DictReader(table.as_csv().splitlines(), quoting=csv.QUOTE_NONNUMERIC))


def test_csv_has_plain_numbers_intervals_apart_and_labels_in_every_row(report):
    ar, _, ssd = csv_rows(report.tables["modes"])
    summary = full()["modes"]["ssd"]
    assert (ssd["mode"], ssd["speedup"], ssd["hit_rate"]) == ("ssd", summary["speedup"], 2 / 3)
    assert [ssd["tokens_per_second_low"], ssd["tokens_per_second_high"]] == summary["intervals"]["tokens_per_second"]
    assert ar["speedup"] == ar["speedup_low"] == ""
    assert [row["batch_size"] for row in csv_rows(report.tables["batch_sizes"])] == [1, 1, 4, 4]


def test_a_spreadsheet_runs_none_of_the_users_text():
    formulas, harmless = ["=1+1", "+1", "-1", "@SUM(A1)", " =1"], ["007", 'a,"=b"', "数学"]
    group = {"prompts": 1, "modes": measured({"ar": 100}, 1)}
    results = evaluation({"ar": 100}, categories=dict.fromkeys([*formulas, *harmless, "\t=1\n=2\udc80"], group))
    names = [row["category"] for row in csv_rows(evaluation_tables(results)["categories"])]
    assert names == [*(f"'{formula}" for formula in formulas), *harmless, r"\t=1\n=2\udc80"]


def test_a_command_sets_aside_its_own_earlier_files_and_no_others(report, tmp_path):
    def contents(folder, pattern):
        return {path.name: path.read_text() for path in folder.glob(pattern) if path.is_file()}

    ours, theirs = ResultFiles("results", "report.html"), ResultFiles("plan", "plan.html")
    small = report._replace(tables={"modes": report.tables["modes"]}, plots={})
    ours.write(tmp_path, {"run": 1}, lambda _: report)
    first = contents(tmp_path, "**/*")
    theirs.write(tmp_path, {"run": 2}, lambda _: small)
    ours.write(tmp_path, {"run": 3}, lambda _: small)
    assert contents(tmp_path / "earlier/1", "**/*") == first and len(first) == 2 + 8 + 7
    assert sorted(contents(tmp_path, "*/*")) == ["plan-modes.csv", "results-modes.csv"]
    assert (ours.read(tmp_path), theirs.read(tmp_path)) == ({"run": 3}, {"run": 2})
    plot = ElementTree.parse(tmp_path / "earlier/1/plots/results-speed.svg").getroot()
    assert plot.tag == "{http://www.w3.org/2000/svg}svg" and "150.0" in plot.itertext()


def test_the_users_matplotlib_settings_neither_matter_nor_change():
    results = evaluation({"ar": 100})
    with matplotlib.rc_context({"text.usetex": True, "font.size": 30}):
        page = html(results)
        assert matplotlib.rcParams["font.size"] == 30
    assert page == html(results)
