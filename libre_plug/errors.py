"""The errors that libre_plug raises. Each message names the cause and the remedy."""

from collections.abc import Iterator
from contextlib import contextmanager


class LibreError(Exception):
    """Base class of every error that libre_plug raises deliberately."""


class ConversionError(LibreError, ValueError):
    """The model cannot be converted or reverted as requested. It is left unchanged."""


class InputError(LibreError, ValueError):
    """An image, a data set or an option is invalid."""


class StateError(LibreError, RuntimeError):
    """A step is missing or out of order, such as a verdict before calibration."""


class CheckpointError(LibreError, ValueError):
    """A checkpoint cannot be written, or cannot be read into this model."""


class MissingExtraError(InputError, ImportError):
    """An optional dependency is not installed."""


@contextmanager
def require_extra(extra: str) -> Iterator[None]:
    """Turn a failed import in the body into an error that names the missing extra."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f'{error.name} is missing. It comes with an extra: pip install "libre-plug[{extra}]"'
        ) from error


def require(is_valid: bool, message: str, error_type: type[LibreError] = InputError) -> None:
    """Raise `error_type(message)` unless a parameter `is_valid`."""
    if not is_valid:
        raise error_type(message)
