"""The `foredraft` command: one Hydra app for each stage."""

import logging
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, NoReturn

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException, OverrideParseException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from foredraft import slurm
from foredraft.models.errors import ForedraftError, first_line

COMMANDS = {
    "run": "data, train, evaluate and export in one go. With no overrides, the quick start",
    "data": "prompts in, the target's own answers out",
    "train": "train a drafter into OUT/drafter, or go on with a stopped run",
    "evaluate": "measure a checkpoint: a table, results.json and report.html",
    "compare": "replay several drafters on the same answers: a table and comparison.html",
    "generate": "stream one answer to a prompt",
    "export": "write a checkpoint for another runtime",
    "serve": "draft for many verifiers, which name its address in decode.service",
    "plan": "projected speed, and the best K, budget and fallback, for other hardware",
}
USAGE = "usage: foredraft COMMAND [key=value ...] [--help]\n\n" + "\n".join(
    f"  {name:10}{does}" for name, does in COMMANDS.items()
)


def main() -> None:
    command, *arguments = sys.argv[1:] or ["--help"]
    if command in ("-h", "--help"):
        print(USAGE)
        return
    if command not in COMMANDS:
        _fail(f"unknown command {command}: choose one of {', '.join(COMMANDS)}")
    from foredraft.overrides import as_typed, is_sweep, keys_first  # imports torch, which the usage can do without

    sweeps = is_sweep(arguments)
    sys.argv = [f"foredraft {command}", *(as_typed(argument, sweeps) for argument in keys_first(arguments))]
    with _one_line_errors(), slurm.submitting():
        app = _app(command, out_varies=any(each.startswith("out=") and "," in each for each in arguments))
        from foredraft.models.ranks import disband
        from foredraft.train.features import sweep

        with sweep() if sweeps else nullcontext():
            app()
        disband()


@contextmanager
def _one_line_errors() -> Iterator[None]:
    try:
        yield
    except (HydraException, OmegaConfBaseException) as error:
        _fail(_config_error(error))
    except (ForedraftError, OSError) as error:
        _fail(str(error))
    except KeyboardInterrupt:
        _fail("interrupted", 130)


def _app(command: str, out_varies: bool) -> Callable[[], Any]:
    from foredraft import commands
    from foredraft.conf.schema import Config
    from foredraft.models.drafter import drafter_kinds, drafter_settings

    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then leaves errors to us
    os.environ["FOREDRAFT_USAGE"] = f"foredraft {command}: {COMMANDS[command]}"
    ConfigStore.instance().store("schema", Config)
    for kind in drafter_kinds():
        ConfigStore.instance().store(f"{kind}_settings", drafter_settings(kind))

    @hydra.main(config_path="pkg://foredraft.conf", config_name="config", version_base="1.3")
    def app(composed: DictConfig) -> None:
        with _one_line_errors():  # in here too, or Hydra would add a line; as a decorator it could not go to Slurm
            run(composed)

    def run(composed: DictConfig) -> None:
        slurm.become_rank()
        _log_to_stderr()
        # Merged once more, so that the schema also checks a user's own config file, and keys added with `+`.
        schema = Config(drafter=drafter_settings(OmegaConf.select(composed, "drafter.kind", default="eagle3")))
        config: Any = OmegaConf.to_object(OmegaConf.merge(schema, OmegaConf.to_container(composed) or {}))
        job = HydraConfig.get()
        if job.mode == RunMode.MULTIRUN and not out_varies and not OmegaConf.is_interpolation(composed, "out"):
            config.out = str(Path(config.out) / str(job.job.num))
        if config.dry_run:
            commands.dry_run(config, command)
        else:
            getattr(commands, command)(config)

    return app


def _config_error(error: BaseException) -> str:
    """Hydra's message names the override; OmegaConf's, behind it, says what is wrong with it."""
    cause = error.__cause__ or error
    if isinstance(cause, OmegaConfBaseException) and cause.full_key:
        unknown = isinstance(cause, AttributeError | KeyError)
        return f"unknown key {cause.full_key}" if unknown else f"{cause.full_key}: {first_line(cause)}"
    if isinstance(error, OverrideParseException):
        return f"cannot read the override {error.override}: {first_line(error)}"
    options = getattr(error, "options", None)
    return first_line(error) + (f"; choose one of {', '.join(options)}" if options else "")


def _log_to_stderr() -> None:
    from tqdm import tqdm
    from transformers.utils import logging as transformers_logging

    from foredraft.models.hardware import first_rank

    class AboveProgress(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            tqdm.write(self.format(record), file=sys.stderr)

    transformers_logging.disable_progress_bar()
    logger = logging.getLogger("foredraft")
    logger.handlers, logger.propagate = [AboveProgress()], False
    logger.setLevel(logging.INFO if first_rank() else logging.WARNING)


def _fail(message: str, status: int = 1) -> NoReturn:
    print(f"foredraft: {message}", file=sys.stderr)
    sys.exit(status)
