"""Validation of the frozen dataclasses that users fill in and checkpoints store as JSON."""

from dataclasses import fields
from types import NoneType, UnionType
from typing import Any, get_args

import numpy as np

from libre_plug.errors import InputError, LibreError


def normalize_fields(record: Any, error_type: type[LibreError] = InputError) -> None:
    """Replace NumPy scalars with Python's, and check the fields that have a scalar type."""
    for field in fields(record):
        value = to_python_scalar(getattr(record, field.name))
        object.__setattr__(record, field.name, value)
        types = set(get_args(field.type) if isinstance(field.type, UnionType) else [field.type])
        accepted: Any = (*types, int) if float in types else tuple(types)
        if types <= {bool, int, float, str, NoneType} and not isinstance(value, accepted):
            expected = getattr(field.type, "__name__", "") if len(types) == 1 else field.type
            raise error_type(f"{field.name} must be of type {expected}, got {value!r}.")


def to_python_scalar(value: Any) -> Any:
    """A float32 goes by its decimal form, so that 0.01 does not become 0.00999999."""
    if isinstance(value, np.floating):
        return float(str(value))
    return value.item() if isinstance(value, np.generic) else value
