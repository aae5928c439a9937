"""Everything that is known about formats 1 to 3: their headers, their keys and their class paths.

Those formats replaced each converted block with a wrapper module. `docs/checkpoints.md` lists them.
"""

import sys
import weakref
from dataclasses import asdict, is_dataclass
from types import MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from libre_plug.adapters.transformers import save_with_current_keys
from libre_plug.adapters.yolo.hooks import YoloHooks
from libre_plug.adapters.yolo.host import YoloHost
from libre_plug.conversion.config import ConversionConfig, Recipe
from libre_plug.conversion.hooks import begin_forward
from libre_plug.conversion.host import Host
from libre_plug.conversion.state import DetectorState
from libre_plug.conversion.summary import BlockSummary, Summary
from libre_plug.data.images import Preprocessing
from libre_plug.data.pairs import Pairs
from libre_plug.data.pixels import PixelScale
from libre_plug.inference.checkpoint import HEADER_UPGRADES
from libre_plug.inference.prediction import Prediction, Verdict
from libre_plug.posteriors import BlockSpec, Posterior, Prior
from libre_plug.posteriors.base import STATE_UPGRADES
from libre_plug.posteriors.context import ForwardContext
from libre_plug.posteriors.full import FullPosterior
from libre_plug.posteriors.mean_field import MeanFieldPosterior
from libre_plug.scoring import network
from libre_plug.scoring.calibration import Calibration
from libre_plug.scoring.fit_storage import BUFFER_PREFIX, SIGNS, compute_signs
from libre_plug.scoring.scorers import LearnedScorer, Scorer

_SHARED_TENSOR_NAMES = ("directions", "heads", "images")
_NETWORK_TENSOR_NAMES = ("filters", "hidden", "outlet", "ceiling")  # Formats 1 and 2 lack them.

# Headers


def upgrade_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Return the old flat `settings` object in the form of `ConversionConfig.to_dict`."""
    settings = dict(settings)
    C, kind, rank, jitter, rate = map(settings.pop, ("C", "posterior", "rank", "jitter", "dropout"))
    variational = settings.pop("variational", None)  # Format 1 lacks it.
    if kind == "mean_field":
        fields = {"jitter": jitter, **variational}
    elif kind == "dropout":
        fields = {"rate": rate}
    elif rank is None:
        kind, fields = "full", {"jitter": jitter, "draw": settings["recipe"]["draw"]}
    else:
        kind, fields = "shared", {"rank": rank}
    blocks = settings.pop("sites")
    return settings | {"blocks": blocks, "posterior": {"kind": kind, "C": C, **fields}}


def upgrade_header(record: dict[str, Any]) -> dict[str, Any]:
    added: dict[str, Any] = {"other_calibrations": [], "training_hashes": [], "fingerprint": None}
    return record | added | {"settings": upgrade_settings(record["settings"])}


# State dicts


def upgrade_shared_tensors(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return a shared wrapper's own tensors by their current names. Last rows were biases."""
    upgraded: dict[str, Tensor] = {}
    for old, new in {"heads": "head", "hidden": "hidden", "outlet": "output"}.items():
        if old in tensors:
            upgraded |= {f"{new}_weight": tensors[old][:-1], f"{new}_bias": tensors[old][-1]}
    renamed = {"images": "sample_count", "ceiling": "log_noise_threshold"}
    for old in tensors.keys() & {"directions", "filters", *renamed}:
        upgraded[renamed.get(old, old)] = tensors[old]
    return upgraded


def upgrade_block_state(posterior: Posterior[Any], state: dict[str, Tensor], prefix: str) -> None:
    """Rename the entries of an old wrapper at `prefix`, in place. Current entries are unchanged."""
    if not any(
        key.startswith((prefix + "block.", prefix + "candidates.", prefix + "heads"))
        for key in state
    ):
        return
    current = posterior.block.state_dict()
    plain_keys = [key for key in current if BUFFER_PREFIX not in key]
    prefixes = {"block.": ""}
    if isinstance(posterior, FullPosterior):
        indices = range(1, posterior.config.C)
        prefixes = {f"candidates.{i}.": f"{posterior.copies_path}.{i}." for i in indices}
        prefixes["candidates.0."] = ""
    renames = {old + key: new + key for old, new in prefixes.items() for key in plain_keys}
    renames = {old: new for old, new in renames.items() if prefix + old in state}
    # A plain block may have a child that is itself named `block`.
    if renames.keys() - current.keys():
        state.update({prefix + new: state.pop(prefix + old) for old, new in renames.items()})
    if BUFFER_PREFIX + "directions" not in current or prefix + "heads" not in state:
        return
    names = [
        name for name in _SHARED_TENSOR_NAMES + _NETWORK_TENSOR_NAMES if prefix + name in state
    ]
    tensors = upgrade_shared_tensors({name: state.pop(prefix + name) for name in names})
    if BUFFER_PREFIX + SIGNS not in current:
        del tensors["sample_count"]  # Only the first block stores it now.
    else:
        absent = ["image_hashes"]
        if not set(names) & set(_NETWORK_TENSOR_NAMES):
            absent += "filters", "log_noise_threshold", *network.LAYER_NAMES
        tensors |= {name: torch.zeros(current[BUFFER_PREFIX + name].shape) for name in absent}
        tensors[SIGNS] = compute_signs(tensors)
    state.update({prefix + BUFFER_PREFIX + name: tensor for name, tensor in tensors.items()})


# Pickles
#
# Hosts call `fuse()` and `state_dict()` on an unpickled model before any forward pass, and
# unpickling runs no code of ours for the model's root. So each stand-in below turns itself into its
# replacement in `__setstate__`, and every reference to it stays valid.


class _Record:
    """Stands in for a class of which only the attributes matter, or nothing at all."""

    def __init__(self, *args: Any) -> None:
        pass


def _to_plain_data(value: Any) -> Any:
    if isinstance(value, _Record):
        return {name: _to_plain_data(field) for name, field in vars(value).items()}
    if isinstance(value, tuple):
        return tuple(map(_to_plain_data, value))
    return asdict(value) if is_dataclass(value) and not isinstance(value, type) else value


class _Tap:
    def __setstate__(self: Any, state: dict[str, Any]) -> None:
        config = ConversionConfig.from_dict(upgrade_settings(_to_plain_data(state["settings"])))
        host = YoloHost() if config.task == "detector" else Host()
        context = ForwardContext(step=state["step"])
        self.__class__ = DetectorState
        self.__init__(config, host, context, {}, Scorer([]), state["calibration"])


def _add_posterior(wrapper: dict[str, Any], block: nn.Module) -> tuple[Any, Any]:
    """Create the posterior that replaces an old one, and return it with the model's state."""
    recorder = next(iter(wrapper["_modules"]["readout"]._forward_hooks.values()))
    state, names = recorder.tap, [spec.name for spec in recorder.tap.config.blocks]
    spec = state.config.blocks[names.index(recorder.name)]
    posterior = state.config.posterior.create_posterior(block, spec, state.context, wrapper["seed"])
    posteriors = state.posteriors | {recorder.name: posterior}
    state.posteriors = {name: posteriors[name] for name in names if name in posteriors}
    state.scorer = Scorer(list(state.posteriors.values()))
    return posterior, state


class _LayoutAdapter:
    """The first base of a block's subclass. Copies and pickles get the block's own class."""

    def __reduce_ex__(self: Any, protocol: Any) -> tuple[Any, ...]:
        return object.__new__, (type(self).__bases__[1],), self.__getstate__()


def _become_block(stand_in: Any, block: nn.Module, wrapper: dict[str, Any]) -> None:
    """Turn `stand_in` into `block`, with the hooks that a host had registered on the wrapper."""
    block_type = type(block)
    try:
        stand_in.__class__ = block_type
    except TypeError:  # Its first base is `ABC` or `Generic`, which changes the object layout.
        stand_in.__class__ = type(block_type.__name__, (_LayoutAdapter, block_type), {})
    for name, value in vars(block).items():
        is_own_method = isinstance(value, MethodType) and value.__self__ is block
        vars(stand_in)[name] = MethodType(value.__func__, stand_in) if is_own_method else value
    for name, hooks in wrapper.items():
        if name.startswith("_forward_") and name in vars(stand_in):
            vars(stand_in)[name].update(hooks)
    for hook in stand_in._load_state_dict_pre_hooks.values():
        if getattr(hook, "with_module", False):
            hook.module = weakref.ref(stand_in)


class _DropoutWrapper:
    def __setstate__(self: Any, wrapper: dict[str, Any]) -> None:
        _become_block(self, wrapper["_modules"]["block"], wrapper)
        _add_posterior(wrapper, self)[0].install()


class _FullWrapper:
    def __setstate__(self: Any, wrapper: dict[str, Any]) -> None:
        block, *copies = wrapper["_modules"]["candidates"]
        _become_block(self, block, wrapper)
        for candidate in self, *copies:  # The wrapper held them all in eval mode.
            for module, mode in zip(candidate.modules(), wrapper["plain_modes"], strict=False):
                module.training = mode
        _add_posterior(wrapper, self)[0].install(copies)


class _SharedWrapper:
    def __setstate__(self: Any, wrapper: dict[str, Any]) -> None:
        _become_block(self, wrapper["_modules"]["block"], wrapper)
        posterior, state = _add_posterior(wrapper, self)
        posterior.install()
        posterior.old_tensors = upgrade_shared_tensors(wrapper["_buffers"])
        if len(state.posteriors) < len(state.config.blocks):
            return
        posteriors = list(state.posteriors.values())
        state.scorer = LearnedScorer(posteriors, wrapper["_buffers"]["heads"].device)
        old_fit = [vars(posterior).pop("old_tensors") for posterior in posteriors]
        fit = [
            {name: old.get(name, tensor) for name, tensor in initial.items()}
            for old, initial in zip(old_fit, state.scorer.create_initial_fit(), strict=True)
        ]
        state.scorer.storage.set_fit(fit)
        state.scorer.storage.link.is_fitting = False


class _MeanField(MeanFieldPosterior):
    """It was never a wrapper. Its block is still incomplete here, and needs no change."""

    def __setstate__(self: Any, old: dict[str, Any]) -> None:
        posterior, state = _add_posterior(old, old["_modules"]["block"])
        self.__class__ = type(posterior)
        vars(self).update(vars(posterior))
        state.posteriors[posterior.spec.name], state.scorer = self, Scorer([self])


class _YoloPasses:
    def __setstate__(self, state: dict[str, Any]) -> None:
        hooks = YoloHooks(state["root"])
        self.open, self.enter, self.close = (
            hooks.open_call,
            hooks.enter_first_layer,
            hooks.close_call,
        )


def prepare_mean_field_load(block: Any, *args: Any) -> None:
    """Replaces the old load hook. Pickles of upgraded models name it."""
    block._libre_posterior.prepare_load(*args)


_OLD_CLASS_PATHS: dict[str, dict[str, Any]] = {
    "pixels": {"PixelScale": PixelScale},
    "pairs": {"Pairs": Pairs},
    "settings": {
        "Calibration": Calibration,
        "Preprocessing": Preprocessing,
        "Prior": Prior,
        "Recipe": Recipe,
        "Settings": _Record,
        "Site": BlockSpec,
        "Variational": _Record,
    },
    "torchtools": {"PerThread": _Record},
    "posteriors.base": {"Mode": _Record},
    "posteriors.dropout": {"Dropout": _DropoutWrapper},
    "posteriors.full": {"FullFade": _FullWrapper},
    "posteriors.mean_field": {"MeanField": _MeanField, "accept_plain": prepare_mean_field_load},
    "posteriors.shared": {"Lineage": _Record, "SharedFade": _SharedWrapper},
    "surgery": {},
    "surgery.pretrained": {"save_with_plain_keys": save_with_current_keys},
    "surgery.summary": {"BlockSummary": BlockSummary, "Summary": Summary},
    "surgery.tap": {
        "Latest": _Record,
        "Recorder": _Record,
        "Scratch": _Record,
        "Tap": _Tap,
        "begin_forward": begin_forward,
    },
    "surgery.yolo_hooks": {"Blueprint": dict, "Passes": _YoloPasses, "UltralyticsBlueprint": dict},
    "detection": {},
    "detection.predict": {"Prediction": Prediction, "Verdict": Verdict},
}


def register_upgrades() -> None:
    """Let `load`, `load_state_dict` and `pickle` read formats 1 to 3."""
    HEADER_UPGRADES.update(dict.fromkeys((1, 2, 3), upgrade_header))
    STATE_UPGRADES.append(upgrade_block_state)
    for path, members in _OLD_CLASS_PATHS.items():
        name = f"libre_plug.{path}"
        vars(sys.modules.setdefault(name, ModuleType(name))).update(members)
