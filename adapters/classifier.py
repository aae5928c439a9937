"""torchvision and timm classifiers, recognised by class name so that neither is imported."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from libre_plug.adapters.classifier_inputs import (
    adapt_scale,
    count_input_channels,
    create_timm_preprocessing,
    get_timm_config,
)
from libre_plug.conversion import convert
from libre_plug.conversion.config import ConversionConfig
from libre_plug.conversion.host import Host, HostCheckpoint, HostDefaults, ReadOptions, find_host
from libre_plug.data.pixels import PixelScale

type ClassId = tuple[str, str]  # A top-level package and a class name.
type LayerFinder = Callable[[nn.Module], list[str]]

IMAGENET = PixelScale((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
SYMMETRIC_SCALE = PixelScale((0.5,), (0.5,))


def attach[Model: nn.Module](model: Model, **options: Any) -> Model:
    """`libre_plug.attach`, with the same keywords, for a torchvision, timm or transformers model.

    The default recipe puts shared candidates on two early blocks and on the last one, and leaves
    the logits unchanged. The paper's recipe puts full candidates on the last block.
    """
    return attach_with_host(model, _find_classifier_host(model), options)


def attach_with_host[Model: nn.Module](
    model: Model, host: Host, options: dict[str, Any], unshared_layers: slice = slice(None)
) -> Model:
    """Call `libre_plug.attach`. With `rank=None`, select this slice of the host's layers."""
    recipe = options.get("recipe")
    is_unshared = options.get("rank", 1) is None and getattr(recipe, "name", recipe) != "paper"
    if is_unshared and options.get("layers") is None:
        layers = host.get_defaults(host.get_network(model)).layers[unshared_layers]
        options = options | {"layers": layers or None}
    return convert.attach(model, host=host, **options)


def find_layers(model: nn.Module) -> list[str]:
    """Return the blocks at about strides 4 and 8 and the last one, or [] for an unknown family."""
    return _find_classifier_host(model).find_layers(model)


def list_class_ids(model: object) -> list[ClassId]:
    """Return the model's class and its bases, in method resolution order."""
    return [(cls.__module__.partition(".")[0], cls.__name__) for cls in type(model).__mro__]


def select_stage_ends(pattern: str, *numbers: int) -> LayerFinder:
    """Select the last block of each stage `pattern.format(number)`. Indices may be negative."""

    def resolve_path(model: nn.Module, stage: str) -> str:
        path, *steps = stage.split(".")
        for step in [*steps, "-1"]:
            is_index = step.lstrip("-").isdigit()
            path = _list_children(model, path)[int(step)] if is_index else f"{path}.{step}"
        return path

    return lambda model: [resolve_path(model, pattern.format(number)) for number in numbers]


def select_transformer_blocks(path: str) -> LayerFinder:
    return lambda model: [*_list_children(model, path)[:2], _list_children(model, path)[-1]]


def _select_by_stride(path: str, stem_stride: int = 1) -> LayerFinder:
    """In a sequence, select the last convolutional members at strides 4 and 8, and the last."""

    def find_members(model: nn.Module) -> list[str]:
        stride, last_by_stride = stem_stride, {}
        for name in _list_children(model, path):
            modules = list(model.get_submodule(name).modules())
            strides = [m.stride for m in modules if isinstance(m, nn.Conv2d | nn.MaxPool2d)]
            stride *= max((x if isinstance(x, int) else x[0] for x in strides), default=1)
            if any(isinstance(module, nn.Conv2d) for module in modules):
                last_by_stride[stride] = name
        names = list(last_by_stride.values())
        return [last_by_stride.get(4, names[0]), last_by_stride.get(8, names[0]), names[-1]]

    return find_members


def _find_dense_blocks(model: nn.Module) -> list[str]:
    blocks = [name for name in _list_children(model, "features") if "denseblock" in name]
    return [blocks[0], blocks[1], blocks[-1]]


def _list_children(model: nn.Module, path: str) -> list[str]:
    return [f"{path}.{name}" for name, _ in model.get_submodule(path).named_children()]


_FAMILIES: dict[ClassId, LayerFinder] = {
    ("torchvision", "ResNet"): select_stage_ends("layer{}", 1, 2, 4),
    ("torchvision", "RegNet"): select_stage_ends("trunk_output.{}", 0, 1, -1),
    ("torchvision", "DenseNet"): _find_dense_blocks,
    ("torchvision", "MobileNetV2"): _select_by_stride("features"),
    ("torchvision", "MobileNetV3"): _select_by_stride("features"),
    ("torchvision", "EfficientNet"): _select_by_stride("features"),
    ("torchvision", "MNASNet"): _select_by_stride("layers"),
    ("torchvision", "ShuffleNetV2"): lambda m: [*select_stage_ends("stage{}", 2, 3)(m), "conv5"],
    ("torchvision", "ConvNeXt"): select_stage_ends("features.{}", 1, 3, -1),
    ("torchvision", "VGG"): _select_by_stride("features"),
    ("torchvision", "VisionTransformer"): select_transformer_blocks("encoder.layers"),
    ("torchvision", "SwinTransformer"): select_stage_ends("features.{}", 1, 3, -1),
    ("timm", "ResNet"): select_stage_ends("layer{}", 1, 2, 4),
    ("timm", "ResNetV2"): select_stage_ends("stages.{}.blocks", 0, 1, -1),
    ("timm", "RegNet"): select_stage_ends("s{}", 1, 2, 4),
    ("timm", "DenseNet"): _find_dense_blocks,
    ("timm", "MobileNetV3"): _select_by_stride("blocks", stem_stride=2),
    ("timm", "EfficientNet"): _select_by_stride("blocks", stem_stride=2),
    ("timm", "ConvNeXt"): select_stage_ends("stages.{}.blocks", 0, 1, -1),
    ("timm", "VGG"): _select_by_stride("features"),
    ("timm", "VisionTransformer"): select_transformer_blocks("blocks"),
    ("timm", "Eva"): select_transformer_blocks("blocks"),
    ("timm", "Beit"): select_transformer_blocks("blocks"),
    ("timm", "SwinTransformer"): select_stage_ends("layers.{}.blocks", 0, 1, -1),
    ("timm", "SwinTransformerV2"): select_stage_ends("layers.{}.blocks", 0, 1, -1),
}


class ClassifierHost(Host):
    """Matches every torchvision or timm class, and any model with timm's `pretrained_cfg`."""

    families: ClassVar[Mapping[ClassId, LayerFinder]] = _FAMILIES
    command_options = "--weights", "--mean", "--std", "--input-size"

    def matches(self, model: nn.Module) -> bool:
        packages = {package for package, _ in list_class_ids(model)}
        return bool(packages & {"torchvision", "timm"} or get_timm_config(model))

    def find_layers(self, model: nn.Module) -> list[str]:
        finder = next(filter(None, map(self.families.get, list_class_ids(model))), None)
        with suppress(AttributeError, IndexError):  # Stages have been removed or renamed.
            return list(dict.fromkeys(finder(model))) if finder else []
        return []

    def get_defaults(self, model: nn.Module) -> HostDefaults:
        channels, config = count_input_channels(model), get_timm_config(model)
        options: dict[str, Any] = {
            "pixel_scale": adapt_scale(self.get_published_scale(model), channels)
        }
        if "architecture" in config and "input_size" in config:
            name = ".".join(filter(None, map(config.get, ("architecture", "tag"))))
            options["architecture"] = f"timm/{name}"
            if channels in (1, 3):
                shape = channels, *config["input_size"][-2:]
                options["preprocessing"] = create_timm_preprocessing(config, shape)
        return HostDefaults(self.find_layers(model), options=options)

    def get_published_scale(self, model: nn.Module) -> PixelScale | None:
        """Return the scale of the family's published weights, where the model states none."""
        class_ids = list_class_ids(model)
        if ("torchvision", "EfficientNet") in class_ids:
            # EfficientNetV2-L alone was published with another normalisation.
            is_v2 = type(model.get_submodule("features.1.0")).__name__ == "FusedMBConv"
            if is_v2 and len(model.get_parameter("features.0.0.weight")) == 32:
                return SYMMETRIC_SCALE
        return IMAGENET if any(package == "torchvision" for package, _ in class_ids) else None

    def get_pixel_scale(self, model: nn.Module) -> PixelScale | None:
        scale, config = super().get_pixel_scale(model), get_timm_config(model)
        if scale is None and "mean" in config and "std" in config:
            scale = PixelScale(config["mean"], config["std"])
            return adapt_scale(scale, count_input_channels(model))
        return scale

    def get_input_shape(self, model: nn.Module) -> Sequence[int] | None:
        shape = get_timm_config(model).get("input_size")
        return shape and (count_input_channels(model), *shape[1:])

    def install_hooks(self, model: Any, begin_forward: Any) -> None:
        super().install_hooks(model, begin_forward)
        # timm's checkpointing calls a stage's members directly, which would skip its candidates.
        has_stages = {("timm", "EfficientNet"), ("timm", "MobileNetV3")} & {*list_class_ids(model)}
        if has_stages and any("forward" in vars(stage) for stage in model.blocks):
            vars(model)["set_grad_checkpointing"] = partial(set_stage_checkpointing, model.blocks)

    def matches_source(self, source: str) -> bool:
        return True  # `read_checkpoint` suggests similar names for an unknown one.

    def read_checkpoint(self, source: str, options: ReadOptions) -> HostCheckpoint:
        from libre_plug.adapters import model_zoo

        return model_zoo.read_classifier(source, options)

    def load_model(self, path: Path, config: ConversionConfig) -> nn.Module | None:
        from libre_plug.adapters import model_zoo

        return model_zoo.load_classifier(path)


def set_stage_checkpointing(stages: nn.Sequential, enable: bool = True) -> None:
    """Pickles name this function and the next."""
    vars(stages)["forward"] = partial(run_stages, stages, enable)


def run_stages(stages: Any, is_checkpointed: bool, x: Tensor) -> Tensor:
    """Run each converted stage whole, and optionally checkpoint the members of the others."""
    for stage in stages:
        runs_whole = "forward" in vars(stage) or not (is_checkpointed and stage.training)
        for module in [stage] if runs_whole else stage:
            x = module(x) if runs_whole else checkpoint(module, x, use_reentrant=False)
    return x


def _find_classifier_host(model: nn.Module) -> ClassifierHost:
    host = find_host(model) if isinstance(model, nn.Module) else None
    return host if isinstance(host, ClassifierHost) else ClassifierHost()
