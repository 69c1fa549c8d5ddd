"""`report.html`: one page that runs nothing and fetches nothing."""

from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from foredraft.inference.evaluation.report.conclusion import conclusion
from foredraft.inference.evaluation.report.plots import FEW, WORK_COLORS, plots
from foredraft.inference.evaluation.report.tables import Results, cautions, printable, remarks, tables


def render(template: str, **values: object) -> str:
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    environment.loader, environment.filters["printable"] = (
        FileSystemLoader(Path(__file__).with_name("templates")),
        printable,
    )
    return environment.get_template(template).render(values)


def render_report(results: Results) -> str:
    return render(
        "report.html",
        results=results,
        conclusion=conclusion(results),
        cautions=cautions(results),
        remarks=remarks(results),
        tables=tables(results),
        plots=plots(results),
        work_colors=WORK_COLORS,
        few=FEW,
    )
