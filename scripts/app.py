"""A command as a Hydra app: its settings composed and checked, and its errors in one line."""

import logging
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException, OverrideParseException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from tqdm import tqdm
from transformers.utils import logging as transformers_logging

from foredraft import commands, slurm
from foredraft.cli import fail
from foredraft.conf.composition import store_schema, to_config
from foredraft.help import did_you_mean, documented_keys
from foredraft.models.common.hardware import first_rank
from foredraft.models.common.plugins import TARGET
from foredraft.models.common.ranks import disband
from foredraft.models.errors import ForedraftError, first_line
from foredraft.overrides import as_typed, is_sweep, keys_first
from foredraft.train.features import sweep


def run_command(command: str, arguments: list[str]) -> None:
    sweeps = is_sweep(arguments)
    sys.argv = [f"foredraft {command}", *(as_typed(argument, sweeps) for argument in keys_first(arguments))]
    out_varies = any(each.startswith("out=") and "," in each for each in arguments)
    with _one_line_errors(), slurm.submitting():
        app = _app(command, out_varies)
        with sweep() if sweeps else nullcontext():
            app()
        disband()


@contextmanager
def _one_line_errors() -> Iterator[None]:
    try:
        yield
    except (HydraException, OmegaConfBaseException) as error:
        fail(_config_error(error))
    except (ForedraftError, OSError) as error:
        fail(str(error))
    except KeyboardInterrupt:
        fail("interrupted", 130)


def _app(command: str, out_varies: bool) -> Callable[[], Any]:
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then leaves errors to us
    store_schema()

    @hydra.main(config_path="pkg://foredraft.conf", config_name="config", version_base="1.3")
    def app(composed: DictConfig) -> None:
        with _one_line_errors():  # in here too, or Hydra would add a line; as a decorator it could not go to Slurm
            run(composed)

    def run(composed: DictConfig) -> None:
        slurm.become_rank()
        _log_to_stderr()
        config = to_config(composed)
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
        if not isinstance(cause, AttributeError | KeyError):
            return f"{cause.full_key}: {first_line(cause)}"
        override = re.match(r"Could not override '([\w.]+)'", str(error))  # OmegaConf stops at the first wrong part
        if override is None:
            return _unknown_key(cause.full_key, cause.parent_node)
        return _unknown_key(override[1], cause.parent_node, ": add it to the YAML file, or put a + before it")
    if isinstance(error, OverrideParseException):
        return f"cannot read the override {error.override}: {first_line(error)}"
    options = getattr(error, "options", None)
    return first_line(error) + (f"; choose one of {', '.join(options)}" if options else "")


def _unknown_key(key: str, section: Any, advice: str = "") -> str:
    """`section` is the node that lacks the key. With a `_target_`, its keys are the user's, and `advice` applies."""
    if isinstance(section, DictConfig) and section.get(TARGET):
        group, _, name = key.partition(".")
        close = get_close_matches(name, [str(each) for each in section], n=1)
        return f"unknown key {key}" + (f": did you mean {group}.{close[0]}?" if close else advice)
    known = (name for row in documented_keys() for name in row.names if name != key)
    return f"unknown key {key}{did_you_mean(key, known)}"


def _log_to_stderr() -> None:
    class AboveProgress(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            tqdm.write(self.format(record), file=sys.stderr)

    transformers_logging.disable_progress_bar()
    logger = logging.getLogger("foredraft")
    logger.handlers, logger.propagate = [AboveProgress()], False
    logger.setLevel(logging.INFO if first_rank() else logging.WARNING)
