"""The first module of libre_plug that a converted YOLO `.pt` file names.

The recipient of such a file may have any release of ultralytics. Older ones, such as 8.4.190, pass
the name of a missing module to pip, unless it starts with a character that no distribution name
has. This name therefore stops the installation and is the error message.
"""

try:
    from libre_plug.adapters.yolo.hooks import create_empty_hooks  # noqa: F401
except ModuleNotFoundError as error:  # ultralytics would pass `error.name` to pip.
    raise ImportError(
        f"This checkpoint needs libre_plug ({error}). Install it from its source checkout."
    ) from error
