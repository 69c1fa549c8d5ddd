"""HTML pages that run nothing and fetch nothing."""

import re
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from foredraft.inference.evaluation.report.conclusion import cautions, conclusion, footnotes
from foredraft.inference.evaluation.report.evaluation_tables import Results, evaluation_tables
from foredraft.inference.evaluation.report.plots import FEW_TRIALS, WORK_COLORS, evaluation_plots
from foredraft.inference.evaluation.report.result_files import Report
from foredraft.inference.evaluation.report.tables import Table, printable


def render(template: str, title: str, tables: dict[str, Table], plots: dict[str, str], **values: object) -> Report:
    loader = FileSystemLoader(Path(__file__).with_name("templates"))
    jinja = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    jinja.filters["printable"] = printable
    inline = {name: _inline(plot) for name, plot in plots.items()}
    return Report(jinja.get_template(template).render(values, title=title, tables=tables, plots=inline), tables, plots)


def render_report(results: Results) -> Report:
    return render(
        "report.html",
        results["target"],
        evaluation_tables(results),
        evaluation_plots(results),
        results=results,
        conclusion=conclusion(results),
        cautions=cautions(results),
        footnotes=footnotes(results),
        work_colors=WORK_COLORS,
        few_trials=FEW_TRIALS,
    )


def _inline(svg: str) -> str:
    """Without the XML header, and without the groups' ids, which every plot numbers alike."""
    return re.sub(r'<g id="[^"]*"', "<g", svg[svg.index("<svg") :])
