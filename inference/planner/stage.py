"""`foredraft plan`, from its settings to its files."""

from pathlib import Path

from foredraft.inference.evaluation.report.result_files import ResultFiles
from foredraft.inference.evaluation.report.tables import Row
from foredraft.inference.planner.hardware_profile import read_hardware
from foredraft.inference.planner.inputs import Models, make_scenario
from foredraft.inference.planner.projection import MOST_REQUESTS, project
from foredraft.inference.planner.report import render_plan
from foredraft.inference.planner.settings import PlanSettings
from foredraft.inference.service.settings import ServeSettings
from foredraft.inference.settings import DecodeSettings
from foredraft.models.common.files import sole_writer
from foredraft.models.errors import require
from foredraft.models.settings import TargetSettings

FILES = ResultFiles("plan", "plan.html")


def write_plan(
    out: Path,
    models: Models,
    settings: PlanSettings,
    decode: DecodeSettings,
    serve: ServeSettings,
    target: TargetSettings,
) -> Row:
    require(decode.width == 1, "decode.width", decode.width, "1: the planner projects chains")
    require(decode.batch_size <= MOST_REQUESTS, "decode.batch_size", decode.batch_size, f"at most {MOST_REQUESTS}")
    with sole_writer(out):
        profile = settings.hardware
        if profile == "measure":
            from foredraft.inference.planner.measuring import measure  # only this needs the engine

            FILES.set_aside(out, "hardware.yaml")
            profile = str(out / "hardware.yaml")
            measure(Path(profile), decode, target)
        scenario = make_scenario(settings, models, read_hardware(profile, settings.figures), decode.batch_size)
        plan = project(scenario, decode, serve, settings.fleet) | {"curves_origin": models.curves_origin}
        FILES.write(out, plan, render_plan)
    return plan
