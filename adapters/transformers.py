"""The image classifiers of Hugging Face's transformers, recognised by class name."""

from functools import partial
from typing import Any

from torch import nn

from libre_plug.adapters import classifier
from libre_plug.conversion.host import ForwardPreHook, Host
from libre_plug.data.pixels import PixelScale

_RESNET = "transformers", "ResNetForImageClassification"
_VIT = "transformers", "ViTForImageClassification"
_FAMILIES = {
    _RESNET: classifier.select_stage_ends("resnet.encoder.stages.{}.layers", 0, 1, -1),
    _VIT: classifier.select_transformer_blocks("vit.layers"),
}


class TransformersHost(classifier.ClassifierHost):
    families = _FAMILIES
    # The command line builds no transformers model.
    matches_source, load_model = Host.matches_source, Host.load_model

    def matches(self, model: nn.Module) -> bool:
        return ("transformers", "PreTrainedModel") in classifier.list_class_ids(model)

    def get_published_scale(self, model: nn.Module) -> PixelScale | None:
        scales = {_VIT: classifier.SYMMETRIC_SCALE, _RESNET: classifier.IMAGENET}
        return next(filter(None, map(scales.get, classifier.list_class_ids(model))), None)

    def install_hooks(self, model: nn.Module, begin_forward: ForwardPreHook) -> None:
        super().install_hooks(model, begin_forward)
        vars(model)["save_pretrained"] = partial(save_with_current_keys, model)


def save_with_current_keys(model: Any, *args: Any, **options: Any) -> None:
    """`save_pretrained`, by default without renaming keys to those of the published checkpoint.

    The Trainer resumes without undoing that renaming, and would lose most of a ViT's weights.
    Pickles name this function.
    """
    type(model).save_pretrained(model, *args, **{"save_original_format": False} | options)
