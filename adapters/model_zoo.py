"""Building timm and torchvision classifiers by name. Importing this module imports both."""

import difflib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import timm
from timm.data import ImageNetInfo, infer_imagenet_subset
from torch import nn
from torchvision import models

from libre_plug.adapters.classifier_inputs import (
    adapt_scale,
    count_input_channels,
    create_timm_preprocessing,
    get_timm_config,
)
from libre_plug.conversion.host import HostCheckpoint, ReadOptions
from libre_plug.conversion.state import get_converted_model
from libre_plug.data.images import Preprocessing
from libre_plug.data.pixels import PixelScale
from libre_plug.errors import CheckpointError, InputError
from libre_plug.inference.checkpoint import Header, check_rebuilt_model, load, read_header
from libre_plug.inference.loader import create_unknown_preprocessing
from libre_plug.utils.files import read_weights


@dataclass(frozen=True)
class _Version:
    """One published set of weights, and what it expects of its input."""

    name: str
    preprocessing: Preprocessing
    pixel_scale: PixelScale | None


def read_classifier(name: str, options: ReadOptions) -> HostCheckpoint:
    """Return the named model, with its published weights or with those in `options.weights`."""
    names, size = _resolve_name(name), options.image_size
    if options.weights is None:
        return _read_published_classifier(names[0], size)
    state = read_weights(options.weights)
    shapes = {key: tensor.shape for key, tensor in state.items()}
    # An architecture is built once for each input size that its layers depend on.
    groups: dict[tuple[str, str], tuple[dict[str, Any], list[_Version]]] = {}
    for full_name in names:
        for version in _list_versions(full_name, size):
            size_options = _get_size_options(version.name, version.preprocessing.shape)
            groups.setdefault((full_name, str(size_options)), (size_options, []))[1].append(version)
    matches, faults = [], []
    for (full_name, _), (size_options, versions) in groups.items():
        model = _build_for_shapes(full_name, shapes, size_options)
        try:
            model.load_state_dict(state)
        except RuntimeError as error:
            faults.append(f"{full_name}: {str(error).splitlines()[1].strip()[:200]}")
        else:
            matches.append((full_name, model, versions))
    if not matches:
        raise InputError(
            f"{options.weights} does not fit {'; '.join(faults)}. Name the model that it is for."
        )
    full_name, model, _ = matches[0]
    versions = [version for *_, versions in matches for version in versions]
    attach_options = _merge_versions(versions, count_input_channels(model), options.pixel_scale)
    return HostCheckpoint(model.eval(), attach_options | _get_name_option(full_name))


def load_classifier(path: Path) -> nn.Module | None:
    """Return the detector in a checkpoint. Only registered names are built, with no download."""
    header = read_header(path)
    architecture, calibration = header.config.architecture, header.calibration
    names = _resolve_name(architecture) if architecture else _list_builders(header.model_class)
    recorded = header.config.preprocessing
    shape = calibration.shapes[1] if calibration else recorded.shape if recorded else None
    load_error = check_error = None
    for name in names:
        for size_options in _list_size_options(name, shape):
            try:
                model = load(_build_for_shapes(name, header.shapes, size_options), path)
            except CheckpointError as error:
                load_error = load_error or error
                continue
            try:
                check_rebuilt_model(model, path)
            except CheckpointError as error:
                check_error = error
                continue
            preprocessing = _resolve_preprocessing(header, model)
            get_converted_model(model).update_config(architecture=name, preprocessing=preprocessing)
            return model
    if failure := check_error or (load_error if architecture else None):
        raise failure
    return None


def get_head_shape(model: nn.Module) -> tuple[str, int]:
    """Return the key of the last layer's weight, and its number of classes."""
    return [(key, len(x)) for key, x in model.named_parameters() if x.ndim > 1][-1]


def _resolve_name(name: str) -> list[str]:
    """Return the meanings of "[LIBRARY/]ARCHITECTURE[.VERSION]", each with its library."""
    prefix, _, short_name = name.rpartition("/")
    architecture, _, version = short_name.partition(".")
    torchvision_names = models.list_models(models)
    is_torchvision = architecture in torchvision_names and (
        not version or version in models.get_model_weights(architecture).__members__
    )
    is_timm = timm.is_model(short_name) and ":" not in short_name
    is_known = {"timm": is_timm and not (version and is_torchvision), "torchvision": is_torchvision}
    if libraries := [x for x in is_known if is_known[x] and prefix in ("", x)]:
        return [f"{library}/{short_name}" for library in libraries]
    similar = difflib.get_close_matches(short_name, {*timm.list_models(), *torchvision_names})
    hint = f"Did you mean {', '.join(similar)}?" if similar else "See timm.list_models()."
    raise InputError(f"{name!r} is not a timm or torchvision classifier. {hint}")


def _list_builders(model_class: str) -> Iterator[str]:
    """Yield the torchvision names whose builders return `model_class`."""
    for name in models.list_models(models):
        return_type = models.get_model_builder(name).__annotations__["return"]
        if getattr(return_type, "__name__", return_type) == model_class:
            yield f"torchvision/{name}"


def _read_published_classifier(name: str, size: int | None) -> HostCheckpoint:
    library, short_name = name.split("/")
    if library == "torchvision" and "." not in short_name:
        name += f".{models.get_model_weights(short_name)['DEFAULT'].name}"
    version = _describe_version(name, size)
    size_options = _get_size_options(name, version.preprocessing.shape) if size else {}
    try:
        model = _build_model(name, is_published=True, **size_options)
    except (OSError, RuntimeError) as error:
        raise InputError(
            f"The published weights of {name} could not be fetched ({error}). "
            "Check the network, or pass a file with --weights."
        ) from error
    # Class names are recorded only for published weights, since others may have any classes.
    if library == "timm":
        subset = infer_imagenet_subset(model)
        descriptions = ImageNetInfo(subset).label_descriptions() if subset else []
        classes = [text.split(",")[0] for text in descriptions]
    else:
        classes = _get_torchvision_weights(name).meta["categories"]
    options = _merge_versions([version], count_input_channels(model), None)
    return HostCheckpoint(model.eval(), options | _get_name_option(name) | {"classes": classes})


def _get_name_option(name: str) -> dict[str, Any]:
    """A timm model states its own name, with the tag."""
    return {} if name.startswith("timm/") else {"architecture": name.partition(".")[0]}


def _get_torchvision_weights(name: str) -> Any:
    architecture, _, version = name.removeprefix("torchvision/").partition(".")
    return models.get_model_weights(architecture)[version]


def _get_registered_config(name: str) -> dict[str, Any]:
    try:
        config = timm.models.get_pretrained_cfg(name.removeprefix("timm/"))
    except RuntimeError as error:
        raise InputError(f"timm cannot build {name}: {error} Check the name.") from error
    return (config or timm.models.PretrainedCfg()).to_dict()


def _list_versions(name: str, size: int | None) -> list[_Version]:
    """Return the version that `name` states, or else all those of its architecture."""
    library, short_name = name.split("/")
    if "." in short_name:
        names = [name]
    elif library == "timm":
        names = [f"timm/{x}" for x in timm.list_pretrained(f"{short_name}.*")] or [name]
    else:
        names = [
            f"{name}.{x.name}" for x in models.get_model_weights(short_name) if x.meta["categories"]
        ]
    return [_describe_version(x, size) for x in names]


def _describe_version(name: str, size: int | None) -> _Version:
    if name.startswith("timm/"):
        config = _get_registered_config(name)
        shape = (3, size, size) if size else config["input_size"]
        scale = PixelScale(config["mean"], config["std"])
        return _Version(name, create_timm_preprocessing(config, shape), scale)
    transform = _get_torchvision_weights(name).transforms()
    published_size, resize = transform.crop_size[0], transform.resize_size[0]
    preprocessing = Preprocessing(published_size, resize, transform.interpolation.value)
    if size not in (None, published_size):  # torchvision defines no pipeline for other sizes.
        preprocessing = Preprocessing(size or published_size, None)
    return _Version(name, preprocessing, PixelScale(transform.mean, transform.std))


def _merge_versions(
    versions: Sequence[_Version], channels: int, given_scale: PixelScale | None
) -> dict[str, Any]:
    """Return the `attach` options on which all `versions` agree. Resizing may remain unknown."""
    first, preprocessings = versions[0], {version.preprocessing for version in versions}
    scales = {given_scale or version.pixel_scale for version in versions}
    missing = ["--input-size"] * (len({x.shape for x in preprocessings}) > 1)
    if missing := missing + ["--mean", "--std"] * (len(scales) > 1):
        missing += ["--resize", "--interpolation"] * (len(preprocessings) > 1)
        raise InputError(
            "The published versions of this architecture prepare images differently. Name the one "
            f"whose pipeline the weights use ({', '.join(x.name for x in versions)}), "
            f"or pass {', '.join(missing)}."
        )
    preprocessing = first.preprocessing
    if len(preprocessings) > 1:
        preprocessing = create_unknown_preprocessing(preprocessing.shape)
    return {
        "pixel_scale": adapt_scale(scales.pop(), channels),
        "preprocessing": _set_channels(preprocessing, channels),
    }


def _set_channels(preprocessing: Preprocessing, channels: int) -> Preprocessing:
    fill = preprocessing.fill
    fill = (round(sum(fill) / len(fill)),) if fill and channels == 1 else fill
    return replace(preprocessing, channels=channels, fill=fill)


def _resolve_preprocessing(header: Header, model: nn.Module) -> Preprocessing | None:
    """Return the recorded preprocessing if it is calibrated, or else one for a calibrated size."""
    recorded, calibration = header.config.preprocessing, header.calibration
    if not (recorded and calibration):
        return recorded
    recorded = _set_channels(recorded, count_input_channels(model))
    if any(x.covers_shape(recorded.shape) for x in (calibration, *header.other_calibrations)):
        return recorded
    if config := get_timm_config(model):
        # `attach` recorded timm's pipeline, which scales with the input size.
        published = create_timm_preprocessing(config, recorded.shape)
        if (recorded.resize, recorded.interpolation) == (published.resize, published.interpolation):
            return create_timm_preprocessing(config, calibration.shapes[1])
    return create_unknown_preprocessing(calibration.shapes[1])


def _get_size_options(name: str, shape: Sequence[int]) -> dict[str, Any]:
    """Return the builder's argument for the input size, if the architecture depends on it."""
    if name.startswith("timm/"):
        is_fixed = _get_registered_config(name).get("fixed_input_size")
        size = shape[-1] if shape[-1] == shape[-2] else tuple(shape[-2:])
        return {"img_size": size} if is_fixed else {}
    return {"image_size": shape[-1]} if name.startswith("torchvision/vit_") else {}


def _list_size_options(name: str, shape: Sequence[int] | None) -> list[dict[str, Any]]:
    """Return the ways in which a model that takes `shape` may have been built."""
    options = _get_size_options(name, shape) if shape and len(shape) == 3 else {}
    if "img_size" not in options:
        return [options]
    is_vit = timm.models.is_model_in_modules(name[5:], ("vision_transformer", "deit", "eva"))
    return [options, {"dynamic_img_size": True} if is_vit else {}]


def _build_model(name: str, *, is_published: bool = False, **options: Any) -> nn.Module:
    library, short_name = name.split("/")
    if library == "timm":
        return timm.create_model(short_name, pretrained=is_published, **options)
    weights = _get_torchvision_weights(name) if is_published else None
    return models.get_model(short_name.partition(".")[0], weights=weights, **options)


def _build_for_shapes(
    name: str, shapes: Mapping[str, Sequence[int]], options: dict[str, Any]
) -> nn.Module:
    """Build the architecture with the classes and the input channels of the stored weights."""
    model, changes = _build_model(name, **options), dict[str, Any]()
    key, default_count = get_head_shape(model)
    if (class_count := (shapes.get(key) or [default_count])[0]) != default_count:
        changes["num_classes"] = class_count
    stem = next((x for x, module in model.named_modules() if isinstance(module, nn.Conv2d)), "")
    if name.startswith("timm/") and tuple(shapes.get(f"{stem}.weight", ()))[1:2] == (1,):
        changes["in_chans"] = 1
    return _build_model(name, **options, **changes) if changes else model
