"""`attach` for the detectors of classic YOLOv5 and of ultralytics, and for their trainers."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from libre_plug.adapters.classifier import attach_with_host
from libre_plug.adapters.yolo.host import YoloHost
from libre_plug.adapters.yolo.rebuilding import restore_conversion
from libre_plug.conversion.config import Recipe
from libre_plug.conversion.state import get_converted_model, is_converted
from libre_plug.conversion.validation import check_plain_model


def attach[Model: nn.Module](
    model: Model,
    *,
    recipe: str | Recipe | None = None,
    checkpoint: Mapping[str, Any] | nn.Module | None = None,
    **options: Any,
) -> Model:
    """`libre_plug.attach` for a YOLO detector, or for an `ultralytics.YOLO` around one.

    The default recipe puts shared candidates on three early blocks and on the blocks that feed the
    Detect layer, and leaves the boxes unchanged. The paper's puts full candidates on the latter.

    Args:
        recipe: By default that of a converted `checkpoint`, or else "default".
        checkpoint: What a trainer rebuilt `model` from: the loaded `.pt` file, or its model. If
            that is converted, its conversion and candidates are restored in place of new ones.
    """
    if isinstance(checkpoint, Mapping):
        checkpoint = checkpoint.get("model") or checkpoint.get("ema")
    if isinstance(checkpoint, nn.Module) and is_converted(checkpoint):
        check_plain_model(network := YoloHost().get_network(model))
        restore_conversion(network, get_converted_model(checkpoint), recipe)
        return model
    return attach_with_host(model, YoloHost(), options | {"recipe": recipe or "default"})
