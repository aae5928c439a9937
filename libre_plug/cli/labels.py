"""The labels of image files: a host's label files, or unambiguous class directories."""

from collections.abc import Sequence
from pathlib import Path

from timm.data import ImageNetInfo
from torch import nn

from libre_plug.adapters.model_zoo import get_head_shape
from libre_plug.conversion.host import LabelReader
from libre_plug.conversion.state import get_converted_model
from libre_plug.tasks import create_task


def create_label_reader(model: nn.Module, data: Path, files: Sequence[Path]) -> LabelReader | None:
    converted = get_converted_model(model)
    reader = converted.state.host.create_label_reader(model, files)
    if reader or not (data.is_dir() and create_task(model).has_class_logits):
        return reader
    class_count = max(2, get_head_shape(model)[1])  # One logit separates two classes.
    labels = infer_directory_labels(data, files, class_count, converted.config.classes)
    return labels.__getitem__ if labels else None


def infer_directory_labels(
    root: Path, files: Sequence[Path], class_count: int, classes: Sequence[str] | None
) -> dict[Path, int] | None:
    """Return each file's class index, or None. A subset of the classes never shifts the indices."""
    if any(file.parent == root for file in files):
        return None
    directories = {file: file.relative_to(root).parts[0] for file in files}
    names, classes = sorted(set(directories.values())), classes or ()
    synsets = ImageNetInfo().label_names() if class_count == 1000 else ()
    is_complete = len(names) == class_count and not classes and not all(map(str.isdecimal, names))
    for indices in (
        {name: i for i, name in enumerate(classes) if classes.count(name) == 1},
        {name: i for i, name in enumerate(synsets)},
        {name: int(name) for name in names if name.isdecimal() and int(name) < class_count},
        {name: i for i, name in enumerate(names) if is_complete},
    ):
        if all(name in indices for name in names):
            return {file: indices[name] for file, name in directories.items()}
    return None
