"""`report.html`: one page that runs nothing and fetches nothing."""

from importlib.resources import files

from jinja2 import Environment, StrictUndefined

from foredraft.inference.plots import FEW, WORK_COLORS, plots
from foredraft.inference.table import Results, cautions, conditions, printable, remarks, tables


def render_report(results: Results) -> str:
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    environment.filters["printable"] = printable
    template = environment.from_string(files("foredraft.inference").joinpath("report.html").read_text("utf-8"))
    return template.render(
        results=results,
        conditions=conditions(results),
        cautions=cautions(results),
        remarks=remarks(results),
        tables=tables(results),
        plots=plots(results),
        work_colors=WORK_COLORS,
        few=FEW,
    )
