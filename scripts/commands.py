"""What each command prints. Results go to stdout, and everything else to stderr."""

import logging
from dataclasses import replace
from pathlib import Path

from foredraft import stages
from foredraft.conf.defaults import decoding_for, drafter_for
from foredraft.conf.schema import Config
from foredraft.dry_run import needs
from foredraft.inference.engine import Engine, open_models
from foredraft.inference.evaluation import metrics
from foredraft.inference.evaluation.report.conclusion import format_results
from foredraft.models.chat.prompts import check_fits, encode_prompt
from foredraft.models.common.hardware import first_rank
from foredraft.models.errors import ForedraftError
from foredraft.train.validation import describe_validation

log = logging.getLogger(__name__)


def run(config: Config) -> None:
    outcome = stages.run(config)
    if outcome.results:
        print(format_results(outcome.results))
    elif config.train.server.url and first_rank():
        print(describe_validation(outcome.checkpoint))
    if outcome.serve_command:
        print(f"\nServe it with:\n{outcome.serve_command}")


def dry_run(config: Config, command: str) -> None:
    if first_rank():
        print(needs(config, command))


def data(config: Config) -> None:
    stages.data(config)


def train(config: Config) -> None:
    log.info("The best drafter is in %s", stages.train(config))


def evaluate(config: Config) -> None:
    if results := stages.evaluate(config):
        print(format_results(results))


def compare(config: Config) -> None:
    from foredraft import study  # matplotlib takes a while to import
    from foredraft.inference.evaluation.report.comparison import format_comparison

    print(format_comparison(study.compare(config)))


def export(config: Config) -> None:
    print(stages.export(config))


def serve(config: Config) -> None:
    from foredraft.inference.service.server import Service

    with Service(config.checkpoint, config.serve, config.decode, config.target) as service:
        if service.monitor.url:
            log.info("Metrics are at %s/metrics, and health at /health", service.monitor.url)
        print(f"decode.service={service.address}", flush=True)
        service.run()


def api(config: Config) -> None:
    from foredraft.inference.api.server import Server

    with Server(config.checkpoint, config.api, config.decode, config.target) as server:
        server.stop_on_signals()
        print(f"{server.url}/v1", flush=True)
        server.run()


def plan(config: Config) -> None:
    from foredraft.inference.planner.inputs import DEFAULT_TARGET, read_models
    from foredraft.inference.planner.report import format_plan
    from foredraft.inference.planner.shapes import shape_of
    from foredraft.inference.planner.stage import write_plan

    drafter = config.drafter
    if config.checkpoint is None:
        target = shape_of(config.target.name or DEFAULT_TARGET, "target.name")
        drafter = drafter_for(config, target.params, target.layers, target.sizes)
    models = read_models(config.plan, config.checkpoint, config.target.name, drafter, config.decode.copy)
    print(format_plan(write_plan(Path(config.out), models, config.plan, config.decode, config.serve, config.target)))


def generate(config: Config) -> None:
    if not config.prompt:
        raise ForedraftError("prompt is not set: add prompt=TEXT")
    source, _ = open_models(config.checkpoint, config.target, [config.decode.mode])
    check_fits(source, encode_prompt(source, config.prompt), "prompt")
    decode = replace(decoding_for(config, source), batch_size=1)
    with Engine(config.checkpoint, decode, config.target) as engine:
        mode = engine.plan(decode).settings.mode
        engine.warm_up([engine.request(config.prompt)], decode)
        for text, answer in engine.stream(config.prompt, config.seed):
            print(text, end="\n" if answer.done else "", flush=True)
    figures = {
        "tokens a second": metrics.tokens_per_second([answer]),
        "tokens a round": metrics.tokens_per_round([answer]),
        "hit rate": metrics.hit_rate([answer]),
    }
    measured = ", ".join(f"{name} {value:.2f}" for name, value in figures.items() if value is not None)
    log.info("%s: %d tokens, %s", mode, len(answer.tokens), measured)
