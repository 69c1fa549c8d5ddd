"""`foredraft plan`, from its settings to `plan.json` and `plan.html`."""

import logging
from pathlib import Path

from foredraft.inference.planner.hardware_profile import read_hardware
from foredraft.inference.planner.inputs import Models, make_scenario
from foredraft.inference.planner.projection import MOST_REQUESTS, Row, project
from foredraft.inference.planner.report import render_plan
from foredraft.inference.planner.settings import PlanSettings
from foredraft.inference.service.settings import ServeSettings
from foredraft.inference.settings import DecodeSettings
from foredraft.models.common.files import atomic, set_aside, sole_writer, write_json
from foredraft.models.errors import require
from foredraft.models.settings import TargetSettings

log = logging.getLogger(__name__)

FILES = ("plan.json", "plan.html")


def write_plan(
    out: Path, models: Models, plan: PlanSettings, decode: DecodeSettings, serve: ServeSettings, target: TargetSettings
) -> Row:
    require(decode.width == 1, "decode.width", decode.width, "1: the planner projects chains")
    require(decode.batch_size <= MOST_REQUESTS, "decode.batch_size", decode.batch_size, f"at most {MOST_REQUESTS}")
    with sole_writer(out):
        profile = plan.hardware
        if profile == "measure":
            from foredraft.inference.planner.measuring import measure  # only this needs the engine

            set_aside(out, ["hardware.yaml", *FILES])
            profile = str(out / "hardware.yaml")
            measure(Path(profile), decode, target)
        scenario = make_scenario(plan, models, read_hardware(profile, plan.figures), decode.batch_size)
        projected = project(scenario, decode, serve, plan.fleet) | {"curves_origin": models.origin}
        set_aside(out, FILES)
        write_json(out / "plan.json", projected)
        with atomic(out / "plan.html") as partial:
            partial.write_text(render_plan(projected), encoding="utf-8")
    log.info("The plots are in %s", out / "plan.html")
    return projected
