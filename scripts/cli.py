"""The `foredraft` command. Help is answered here, before torch and Hydra are imported."""

import sys
from importlib.metadata import version
from typing import NoReturn

from foredraft.help import COMMANDS, USAGE, command_help, did_you_mean

HELP_FLAGS = {"-h", "--help"}


def main() -> None:
    command, *arguments = sys.argv[1:] or ["--help"]
    if command in HELP_FLAGS:
        print(USAGE)
    elif "--version" in (command, *arguments):
        print(f"foredraft {version('foredraft')}")
    elif command not in COMMANDS:
        advice = did_you_mean(command, COMMANDS) or f": choose one of {', '.join(COMMANDS)}"
        fail(f"unknown command {command}{advice}")
    elif HELP_FLAGS.intersection(arguments):
        print(command_help(command))
    else:
        try:
            from foredraft.app import run_command
        except KeyboardInterrupt:
            fail("interrupted", 130)
        run_command(command, arguments)


def fail(message: str, status: int = 1) -> NoReturn:
    print(f"foredraft: {message}", file=sys.stderr)
    sys.exit(status)
