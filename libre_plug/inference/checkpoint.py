"""One safetensors file that holds a whole detector. `docs/checkpoints.md` gives the format."""

import copy
import json
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from libre_plug.conversion.config import ConversionConfig
from libre_plug.conversion.convert import install_conversion
from libre_plug.conversion.host import find_host
from libre_plug.conversion.state import get_converted_model
from libre_plug.conversion.validation import check_plain_model
from libre_plug.errors import CheckpointError
from libre_plug.inference.probe import create_fingerprint, matches_fingerprint, matches_probe
from libre_plug.scoring.calibration import Calibration
from libre_plug.utils.distributed import check_not_sharded
from libre_plug.utils.files import PathLike, atomic_write
from libre_plug.utils.hashing import compute_digest

FORMAT_VERSION = 4
METADATA_KEY = "libre_plug"
# For each earlier format, a function that rewrites its JSON record in the current format.
HEADER_UPGRADES: dict[int, Callable[[dict[str, Any]], dict[str, Any]]] = {}


@dataclass(frozen=True)
class Header:
    """A checkpoint's description. `docs/checkpoints.md` explains the fields."""

    config: ConversionConfig
    calibration: Calibration | None
    other_calibrations: tuple[Calibration, ...]
    training_hashes: frozenset[int]
    fingerprint: dict[str, Any] | None
    tensor_checksum: str | None
    model_class: str
    shapes: dict[str, tuple[int, ...]]


def save(model: nn.Module, path: PathLike) -> None:
    """Write the weights, the conversion and the calibrations, atomically."""
    converted = get_converted_model(model)
    check_not_sharded(model.modules())
    # Copies, because the format stores neither strides nor tied weights.
    tensors = {
        key: tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
        for key, tensor in converted.root.state_dict().items()
    }
    state = converted.state
    record = {
        "format": FORMAT_VERSION,
        "model_class": type(converted.root).__name__,
        "settings": state.host.record_attributes(converted.root, state.config).to_dict(),
        "calibration": state.calibration and asdict(state.calibration),
        "other_calibrations": list(map(asdict, state.other_calibrations)),
        "training_hashes": sorted(state.training_hashes),
        "fingerprint": create_fingerprint(converted),
        "tensor_checksum": compute_digest(sorted(tensors.items())),
    }
    record["checksum"] = compute_checksum(record)
    with atomic_write(path) as temporary_path:
        save_file(tensors, temporary_path, metadata={METADATA_KEY: json.dumps(record)})


def load[Model: nn.Module](model: Model, path: PathLike) -> Model:
    """Convert the plain architecture as the checkpoint says, in place, and restore all its state.

    The model keeps its device, dtype and mode. On an error it is unchanged.
    """
    network = find_host(model).unwrap_pipeline(model) if isinstance(model, nn.Module) else model
    check_plain_model(network)
    header, tensors = read_header(path), load_file(path)
    if header.tensor_checksum not in (None, compute_digest(sorted(tensors.items()))):
        raise CheckpointError(f"{path} is damaged: its checksum does not match. Copy it again.")
    try:
        faults = _find_mismatches(network, header.config, tensors)
    except (RuntimeError, LookupError, ValueError, TypeError, MemoryError) as error:
        faults = [f"its conversion fails ({error})"]
    if faults:
        more = f", and {len(faults) - 1} more differences" if faults[1:] else ""
        raise CheckpointError(
            f"{path} is for another architecture than this {type(model).__name__}: {faults[0]}"
            f"{more}. Pass a plain {header.config.architecture or header.model_class} "
            "built as the saved one was."
        )
    install_conversion(network, header.config)
    network.load_state_dict(tensors)
    state = get_converted_model(model).state
    state.calibration, state.other_calibrations = header.calibration, header.other_calibrations
    state.training_hashes = header.training_hashes
    state.host.restore_attributes(network, header.config)
    return model


def check_rebuilt_model(model: nn.Module, path: PathLike) -> None:
    """Raise unless a model that was built by name and loaded behaves as the saved one did."""
    converted, header = get_converted_model(model), read_header(path)
    calibration = header.calibration
    try:
        if header.fingerprint:
            matches = matches_fingerprint(converted, header.fingerprint)
        else:
            shape, probe = (calibration.shapes[1], calibration.probe) if calibration else ((), None)
            matches = not probe or matches_probe(converted, shape, probe)
    except RuntimeError, LookupError, ValueError, TypeError, AssertionError:
        matches = False
    if not matches:
        raise CheckpointError(
            f"The stock {type(converted.root).__name__} gives other outputs than the model that "
            f"was saved in {path}, which was modified. Build it in Python and call load()."
        )


def compute_checksum(record: dict[str, Any]) -> str:
    content = {key: value for key, value in record.items() if key != "checksum"}
    return compute_digest(json.dumps(content, sort_keys=True))


def read_header(path: PathLike) -> Header:
    """Read a checkpoint's record and its tensors' shapes, without the tensors."""
    if not Path(path).is_file():
        raise CheckpointError(f"There is no checkpoint file {path}. Check the path.")
    try:
        with safe_open(path, "pt") as file:
            text = (file.metadata() or {}).get(METADATA_KEY)
            shapes = {key: tuple(file.get_slice(key).get_shape()) for key in file.keys()}  # noqa: SIM118
    except (SafetensorError, OSError) as error:
        raise CheckpointError(
            f"{path} is truncated, damaged or not a safetensors file ({error}). "
            "Copy it again, or make a new one with save()."
        ) from error
    if text is None:
        raise CheckpointError(f"{path} holds plain weights, not a detector. Make one with save().")
    try:
        record = json.loads(text)
        if (version := record["format"]) <= FORMAT_VERSION:
            return _parse_record(record, shapes)
    except (ValueError, LookupError, TypeError, ArithmeticError, RuntimeError) as error:
        raise CheckpointError(
            f"The record in {path} is damaged ({error!r}). Copy the file again, or make a new one."
        ) from error
    raise CheckpointError(
        f"{path} has the newer format {version}, and this libre_plug reads up to format "
        f"{FORMAT_VERSION}. Upgrade libre_plug."
    )


def _parse_record(record: dict[str, Any], shapes: dict[str, tuple[int, ...]]) -> Header:
    is_current = record["format"] == FORMAT_VERSION
    if (is_current or "checksum" in record) and record["checksum"] != compute_checksum(record):
        raise ValueError("its checksum does not match")
    record = record if is_current else HEADER_UPGRADES[record["format"]](record)
    return Header(
        ConversionConfig.from_dict(record["settings"]),
        None if record["calibration"] is None else Calibration(**record["calibration"]),
        tuple(Calibration(**fields) for fields in record["other_calibrations"]),
        frozenset(map(int, record["training_hashes"])),
        record["fingerprint"],
        str(record["tensor_checksum"]) if is_current else None,
        str(record["model_class"]),
        shapes,
    )


def read_tensor(path: PathLike, key: str) -> Tensor:
    with safe_open(path, "pt") as file:
        return file.get_tensor(key)


def _find_mismatches(
    model: nn.Module, config: ConversionConfig, tensors: dict[str, Tensor]
) -> list[str]:
    """Convert a copy of the model without storage, and compare every key and shape."""
    modules = dict(model.named_modules())
    if faults := [f"it has no module '{x.name}'" for x in config.blocks if x.name not in modules]:
        return faults
    if faults := config.posterior.find_mismatches(modules[config.blocks[0].name], len(tensors)):
        return faults
    # Pruning stores computed weights as plain attributes, which `deepcopy` rejects.
    attributes = [x for module in modules.values() for x in vars(module).values()]
    members = [*model.state_dict(keep_vars=True).values(), *attributes]
    memo = {id(x): _create_meta_tensor(x) for x in members if isinstance(x, Tensor)}
    trial_model, tensors = copy.deepcopy(model, memo), dict(tensors)
    install_conversion(trial_model, config)
    for name, posterior in get_converted_model(trial_model).state.posteriors.items():
        posterior.upgrade_state(tensors, name and f"{name}.")
    expected = {key: tuple(x.shape) for key, x in trial_model.state_dict().items()}
    actual = {key: tuple(x.shape) for key, x in tensors.items()}
    return [
        f"'{key}' is {expected.get(key, 'absent')} here and {actual.get(key, 'absent')} in the file"
        for key in expected | actual
        if expected.get(key) != actual.get(key)
    ]


def _create_meta_tensor(tensor: Tensor) -> Tensor:
    empty = torch.empty_like(tensor, device="meta")
    return nn.Parameter(empty, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else empty
