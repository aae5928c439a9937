"""The state that a conversion keeps on the model, and access to it through wrappers."""

from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor, nn

from libre_plug.conversion.config import ConversionConfig
from libre_plug.conversion.host import Host, find_host
from libre_plug.conversion.ownership import ForwardTracker
from libre_plug.data.hashes import hash_images
from libre_plug.data.pixels import PixelScale
from libre_plug.errors import InputError, StateError
from libre_plug.posteriors import Posterior
from libre_plug.posteriors.context import ForwardContext
from libre_plug.scoring.calibration import Calibration
from libre_plug.scoring.scorers import Scorer
from libre_plug.utils.modules import ForwardArguments, Transient, move_to_model
from libre_plug.utils.torch_internals import BatchNorm, list_modules

STATE_ATTRIBUTE = "_libre_tap"  # Pickles store this name.


@dataclass
class TrainingState(Transient):
    """What `penalty` keeps between calls.

    Attributes:
        pending_arguments: Those of the training pass that `penalty` has not yet processed.
        uncollected_count: The number of training passes since the last `penalty`.
        strategy: The posterior's `TrainingStrategy`.
        attacked_batch: The latest batch that an `Adversary` attacked.
    """

    pending_arguments: ForwardArguments | None = None
    uncollected_count: int = 0
    strategy: Any = None
    attacked_batch: Any = None


@dataclass
class VerificationState(Transient):
    """The model's `WeightSignature` at the last check, and the scorer's hash at the first."""

    signature: Any = None
    first_digest: str | None = None


@dataclass(eq=False)
class DetectorState:
    """A plain attribute of the converted model, so it adds no module and no key.

    Attributes:
        posteriors: By block path, in execution order.
        calibration, other_calibrations: The latest one, and earlier ones for other input sizes.
        training_hashes: Those of the images on which `refine` has trained weights.
    """

    config: ConversionConfig
    host: Host
    context: ForwardContext
    posteriors: dict[str, Posterior[Any]]
    scorer: Scorer
    calibration: Calibration | None = None
    other_calibrations: tuple[Calibration, ...] = ()
    training_hashes: frozenset[int] = frozenset()
    tracker: ForwardTracker = field(default_factory=ForwardTracker)
    training: TrainingState = field(default_factory=TrainingState)
    verification: VerificationState = field(default_factory=VerificationState)

    def get_calibrations(self) -> list[Calibration]:
        """Return all stored calibrations, the latest first."""
        return [self.calibration, *self.other_calibrations] if self.calibration else []


@dataclass(frozen=True)
class ConvertedModel:
    """A converted model and its state."""

    root: nn.Module
    state: DetectorState

    @property
    def config(self) -> ConversionConfig:
        return self.state.config

    @property
    def context(self) -> ForwardContext:
        return self.state.context

    @property
    def is_refined(self) -> bool:
        posteriors = self.state.posteriors.values()
        return self.state.scorer.is_fitted and all(x.is_refined for x in posteriors)

    def update_config(self, **changes: Any) -> None:
        """Change descriptive fields of the config, such as `preprocessing`."""
        self.state.config = replace(self.config, **changes)

    def get_variance_parts(self) -> dict[str, Tensor]:
        """Return each block's variance parts `[B, G]` for this thread's latest pass."""
        return self.state.scorer.get_variance_parts(self.context.record)

    def compute_uncertainty(self) -> Tensor:
        return self.state.scorer.compute_uncertainty(self.context.record)

    def compute_score(self) -> Tensor:
        return self.state.scorer.compute_score(self.context.record)

    def hash_images(self, inputs: Tensor) -> list[int]:
        """Return a hash of each image in a batch of model inputs."""
        inputs = move_to_model(inputs.detach(), self.root)
        return hash_images(
            inputs, self.config.pixel_scale, self.state.host.get_valid_region(inputs)
        )

    def get_refinement_hashes(self) -> set[int]:
        return self.state.scorer.get_image_hashes() | self.state.training_hashes

    def list_training_norms(self) -> list[BatchNorm]:
        """Return the BatchNorm layers that use batch statistics in the current mode."""
        frozen = {m for x in self.state.posteriors.values() for m in x.get_frozen_modules()}
        norms = [m for m in list_modules(self.root) if isinstance(m, BatchNorm)]
        return [norm for norm in norms if norm.training and norm not in frozen]


def _find_roots(model: nn.Module) -> list[nn.Module]:
    if STATE_ATTRIBUTE in vars(model):
        return [model]
    return [module for module in list_modules(model) if STATE_ATTRIBUTE in vars(module)]


def is_converted(model: object) -> bool:
    """Return whether `model` is a converted model or a wrapper around one."""
    return isinstance(model, nn.Module) and bool(_find_roots(model))


def get_converted_model(model: nn.Module) -> ConvertedModel:
    """Return the converted model in `model`, which may be a DDP, compile, EMA or other wrapper."""
    roots, name = _find_roots(model), type(model).__name__
    if not roots:
        raise StateError(f"This {name} is not converted. Call convert(), attach() or load().")
    if len(roots) > 1:
        raise StateError(f"This {name} holds {len(roots)} converted models. Pass one of them.")
    return ConvertedModel(roots[0], getattr(roots[0], STATE_ATTRIBUTE))


def get_pixel_scale(model: nn.Module) -> PixelScale | None:
    """Return the scale that a converted or plain model states."""
    if is_converted(model):
        return get_converted_model(model).config.pixel_scale
    return find_host(model).get_pixel_scale(model)


def require_pixel_scale(model: nn.Module, given: PixelScale | None = None) -> PixelScale:
    if (scale := given or get_pixel_scale(model)) is None:
        raise InputError(
            "The model's pixel scale is not stated. Pass pixel_scale=PixelScale(mean, std), "
            "or PixelScale() if it takes [0, 1] pixels as they are."
        )
    return scale
