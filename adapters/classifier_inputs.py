"""What a timm or torchvision classifier expects of its input. Neither library is imported."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from torch import nn

from libre_plug.data.images import Preprocessing
from libre_plug.data.pixels import PixelScale


def get_timm_config(model: nn.Module) -> Mapping[str, Any]:
    return getattr(model, "pretrained_cfg", None) or {}


def count_input_channels(model: nn.Module) -> int:
    """timm's `in_chans=` and a replaced first convolution both leave `pretrained_cfg` at 3."""
    first = next((module for module in model.modules() if isinstance(module, nn.Conv2d)), None)
    if first and first.in_channels in (1, 3):
        return first.in_channels
    return getattr(model, "in_chans", None) or get_timm_config(model).get("input_size", [3])[0]


def adapt_scale(scale: PixelScale | None, channels: int) -> PixelScale | None:
    """Return an RGB scale's average for grey input, and None if it has other channels."""
    if scale is None or {len(scale.mean), len(scale.std)} <= {1, channels}:
        return scale
    return PixelScale((fmean(scale.mean),), (fmean(scale.std),)) if channels == 1 else None


def create_timm_preprocessing(config: Mapping[str, Any], shape: Sequence[int]) -> Preprocessing:
    """Return what timm's `create_transform` does with a `pretrained_cfg`, at this input shape."""
    channels, height, width = shape
    fraction, mode = config.get("crop_pct") or 0.875, config.get("crop_mode") or "center"
    fill: tuple[int, ...] | None = (0,) if fraction > 1 else None
    if mode == "border":
        means = config["mean"]
        fill = tuple(round(255 * x) for x in ([fmean(means)] if channels == 1 else means))
    return Preprocessing(
        height,
        int(height / fraction),
        config.get("interpolation") or "bicubic",
        crop_mode=mode,
        width=None if width == height else width,
        resize_width=None if width == height else int(width / fraction),
        channels=channels,
        fill=fill,
    )
