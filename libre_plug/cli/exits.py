"""Turning every failure of a command into a message and an exit status."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

from libre_plug.errors import LibreError
from libre_plug.utils.console import print_error


@contextmanager
def exit_on_error() -> Iterator[None]:
    """Exit with 130 on Ctrl-C and with 2 on any exception. Status 1 is left to `scan`."""
    try:
        yield
    except KeyboardInterrupt as interrupt:
        _exit_with_message("Interrupted.", interrupt, 130)
    except (LibreError, OSError) as error:
        _exit_with_message(f"Error: {error}", error, 2)
    except Exception as error:
        _exit_with_message(f"Error: unexpected {type(error).__name__}: {error}", error, 2)


def _exit_with_message(message: str, error: BaseException, status: int) -> NoReturn:
    with suppress(OSError, ValueError):
        print_error("\n".join([message, *getattr(error, "__notes__", ())]))
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:  # The flush at exit would fail too, and change the status to 120.
            with suppress(OSError), open(os.devnull, "wb") as null_device:
                os.dup2(null_device.fileno(), stream.fileno())
    sys.exit(status)
