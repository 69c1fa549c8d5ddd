"""The one exception that users are meant to see."""

from collections.abc import Iterator
from contextlib import contextmanager

from huggingface_hub.errors import StrictDataclassError

# What code raises when it reads a file with missing or mistyped entries.
MALFORMED = (ArithmeticError, AttributeError, LookupError, RuntimeError, StrictDataclassError, TypeError, ValueError)


class ForedraftError(Exception):
    """A fault in the user's input or set-up. The message is one line that names the cause."""


def require(holds: bool, key: str, value: object, rule: str) -> None:
    """Refuse a setting, by its full key."""
    if not holds:
        raise ForedraftError(f"{key}={value} must be {rule}")


def require_choice(key: str, value: str, *choices: str) -> None:
    require(value in choices, key, value, f"one of {', '.join(choices)}")


def require_at_least(least: float, section: str, **values: float | None) -> None:
    for name, value in values.items():
        require(value is None or value >= least, f"{section}.{name}", value, f"at least {least}")


def first_line(error: BaseException) -> str:
    """Another library's error, cut to fit into one of ours."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


@contextmanager
def unusable_config(label: str, problem: str = "has a config.json that cannot be used") -> Iterator[None]:
    """Around code that reads the file of `label`: what its malformed content causes becomes one line."""
    try:
        yield
    except MALFORMED as error:
        cause = " ".join(str(error).split())[:200]
        raise ForedraftError(f"{label} {problem} ({type(error).__name__}: {cause})") from error
