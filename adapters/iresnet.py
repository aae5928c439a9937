"""arcface_torch's IResNet-18 to 200, recognised by structure, and the defaults of face models."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from libre_plug.adapters.classifier import SYMMETRIC_SCALE, attach_with_host
from libre_plug.conversion import convert
from libre_plug.conversion.config import Recipe
from libre_plug.conversion.host import Host, HostDefaults
from libre_plug.conversion.state import is_converted
from libre_plug.conversion.validation import check_plain_model
from libre_plug.data.images import Preprocessing
from libre_plug.errors import CheckpointError, ConversionError
from libre_plug.utils.files import PathLike, read_weights

PAPER = Recipe("paper", alpha=100.0, noise=(16 / 255, 32 / 255))
SCALE, SIDE, LAST_LAYER = SYMMETRIC_SCALE, 112, slice(-1, None)
ONNX_ARCHITECTURE = "onnx"  # In a checkpoint, marks a face model that carries its own graph.


def attach[Model: nn.Module](
    model: Model, *, weights: PathLike | None = None, **options: Any
) -> Model:
    """`libre_plug.attach` for an IResNet, or with `layers` for another face backbone.

    The default recipe puts shared candidates on the last block of each stage, and leaves the
    embeddings unchanged. Every other posterior is put on the last block alone.

    Args:
        weights: A `model.pt` of arcface_torch, whose trainer cannot start from one by itself. It
            may be plain, or from a run with the same conversion.
    """
    if options.get("layers") is None and not IResNetHost().matches(model):
        raise ConversionError(
            f"This {type(model).__name__} is not an IResNet. For another face backbone, select a "
            "few early blocks and the last one: attach(model, layers=[early, middle, last])."
        )
    if not weights:
        return attach_with_host(model, IResNetHost(), options, LAST_LAYER)
    check_plain_model(model)
    state = read_weights(weights)
    original_state = {key: x.clone() for key, x in model.state_dict().items()}
    try:
        model.load_state_dict(state, strict=False)  # The conversion checks BatchNorm statistics.
        attach_with_host(model, IResNetHost(), options, LAST_LAYER).load_state_dict(state)
    except (RuntimeError, ConversionError) as error:
        if is_converted(model):
            convert.revert(model, keep=0)
        model.load_state_dict(original_state)
        if isinstance(error, ConversionError):
            raise
        raise CheckpointError(
            f"{weights} does not fit this model: {' '.join(str(error).split())[:300]} "
            "Build the backbone that it is for, and pass the recipe and C that it was trained with."
        ) from error
    return model


def create_face_defaults(stage_ends: Sequence[str], **options: Any) -> HostDefaults:
    options["embedding"], options["example"] = True, torch.zeros(1, 3, SIDE, SIDE)
    options["preprocessing"] = Preprocessing(SIDE, SIDE, aligned=True)
    return HostDefaults(stage_ends, paper_recipe=PAPER, options=options)


class IResNetHost(Host):
    def matches(self, model: nn.Module) -> bool:
        return bool(_find_stage_ends(model))

    def get_defaults(self, model: nn.Module) -> HostDefaults:
        return create_face_defaults(_find_stage_ends(model), pixel_scale=SCALE)


def _find_stage_ends(model: nn.Module) -> list[str]:
    children = dict(model.named_children()) if isinstance(model, nn.Module) else {}
    stages = [children.get(f"layer{i}") for i in range(1, 5)]
    lengths = [len(stage) for stage in stages if isinstance(stage, nn.Sequential)]
    if len(lengths) < 4 or not {"prelu", "fc", "features"} <= children.keys():
        return []
    return [f"layer{i}.{length - 1}" for i, length in enumerate(lengths, 1)]
