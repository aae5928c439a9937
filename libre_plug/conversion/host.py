"""The interface to the code that a model comes from and runs in, and the registry of hosts."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from libre_plug.conversion.config import ConversionConfig, Recipe
from libre_plug.data.anchors import AnchorPredictions
from libre_plug.data.pixels import PixelScale
from libre_plug.data.regions import Region
from libre_plug.utils.torch_internals import add_persistent_hook

type ForwardPreHook = Callable[[nn.Module, tuple[Any, ...], dict[str, Any]], None]
type LabelReader = Callable[[Path], Any]


@dataclass(frozen=True)
class HostDefaults:
    """What `attach` fills in.

    Attributes:
        layers: The blocks for shared candidates. Empty if the host does not know them.
        final_layers: The blocks for the paper's recipe. By default the last of `layers`.
        paper_recipe: The meaning of `recipe="paper"`.
        options: Further arguments of `convert`.
    """

    layers: Sequence[str] = ()
    final_layers: Sequence[str] = ()
    paper_recipe: Recipe = field(default_factory=lambda: Recipe("paper"))
    options: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class ReadOptions:
    """The command line's `--weights`, `--repo`, `--imgsz` or `--input-size`, and `--mean/--std`."""

    weights: Path | None = None
    repo: Path | None = None
    image_size: int | None = None
    pixel_scale: PixelScale | None = None


@dataclass
class HostCheckpoint:
    """A model that a host has read, in eval mode.

    Attributes:
        options: Further arguments of `attach`, such as `preprocessing` and `classes`.
        record: The rest of the file, which `write_checkpoint` preserves.
    """

    model: nn.Module
    options: dict[str, Any] = field(default_factory=dict)
    record: dict[str, Any] = field(default_factory=dict)


class Host:
    """The defaults suit a plain torch model. A subclass overrides what its host does differently.

    Converted models hold their host and pickle it, so it must be importable and stateless.

    Attributes:
        checkpoint_suffix: Set if the host stores detectors in its own format, not that of `save`.
        command_options: Which of --weights, --mean, --std, --imgsz and --repo apply to its models.
    """

    checkpoint_suffix: str | None = None
    command_options: Sequence[str] = ("--mean", "--std")

    def matches(self, model: nn.Module) -> bool:
        return False

    def get_network(self, model: nn.Module) -> nn.Module:
        """Return the module to convert, if `model` may be the host's wrapper around it."""
        return model

    def unwrap_pipeline(self, model: nn.Module) -> nn.Module:
        """Return the network if calling `model` runs the host's pipeline, not a forward pass."""
        return model

    def get_defaults(self, model: nn.Module) -> HostDefaults:
        return HostDefaults()

    def get_task_name(self, model: nn.Module) -> str | None:
        """Return the task that the model's structure implies, if any."""
        return None

    def get_pixel_scale(self, model: nn.Module) -> PixelScale | None:
        """Return the scale that the plain model itself states."""
        scale = getattr(model, "pixel_scale", None)
        return scale if isinstance(scale, PixelScale) else None

    def get_input_shape(self, model: nn.Module) -> Sequence[int] | None:
        """Return the input shape that the model itself states, without the batch axis."""
        return None

    def check_model(self, model: nn.Module) -> None:
        """Raise `ConversionError` if the model cannot be converted."""

    def check_posterior(self, posterior: str) -> None:
        """Raise `ConversionError` if the host cannot run this `posterior` of `convert`."""

    def install_hooks(self, model: nn.Module, begin_forward: ForwardPreHook) -> None:
        """Arrange for `begin_forward(model, args, kwargs)` to be called with each input."""
        add_persistent_hook(model, "forward_pre", begin_forward, with_kwargs=True)

    def get_valid_region(self, inputs: Tensor) -> Region | None:
        """Return the part of each input that is not the host's padding. None means all of it."""
        return None

    def get_calibration_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        """Return what a calibration must match of an input shape without the batch axis."""
        return tuple(shape)

    def get_loss_scale(self, batch: Tensor) -> int:
        """Return the factor by which the host multiplies its mean loss."""
        return 1

    def count_early_blocks(self, model: nn.Module, names: Sequence[str]) -> int:
        """Return how many of the shared blocks, from the first, learn their directions.

        Late blocks keep random ones. They detect iterative attacks, which inflate late features
        in every direction, and a fit would only overfit them to one-step attacks.
        """
        return max(1, len(names) - 1)

    def prepare_for_gradients(self, model: nn.Module) -> None:
        """Called before a forward pass that will be differentiated."""

    def prepare_for_export(self, model: nn.Module) -> None:
        """Called on the private copy that is traced for ONNX."""

    def record_attributes(self, model: nn.Module, config: ConversionConfig) -> ConversionConfig:
        """Return the config for `save`, with what the host keeps outside the state dict."""
        return config

    def restore_attributes(self, model: nn.Module, config: ConversionConfig) -> None:
        """Called after `load`, with the config that `record_attributes` returned."""

    # Files. Only the command line needs these.

    def matches_source(self, source: str) -> bool:
        """Return whether `read_checkpoint` opens this file path or model name."""
        return False

    def read_checkpoint(self, source: str, options: ReadOptions) -> HostCheckpoint:
        """Required if `matches_source` can be true."""
        raise NotImplementedError

    def write_checkpoint(self, checkpoint: HostCheckpoint, path: Path) -> None:
        """Required if `checkpoint_suffix` is set."""
        raise NotImplementedError

    def load_model(self, path: Path, config: ConversionConfig) -> nn.Module | None:
        """Build the architecture of a file from `save` and `load` it. None if it is not known."""
        return None

    def create_inference_model(self, model: nn.Module) -> nn.Module:
        """Return the model as the host predicts with it, which may be a copy."""
        return model

    def list_data_files(self, data: Path, splits: Sequence[str], repo: Path | None) -> list[Path]:
        """If `data` is the host's data set file, return the images of its first listed split."""
        return []

    def create_label_reader(self, model: nn.Module, files: Sequence[Path]) -> LabelReader | None:
        """Return a function from an image file to its label, if the host has label files."""
        return None


class DetectorHost(Host, ABC):
    """A host of object detectors."""

    def get_task_name(self, model: nn.Module) -> str:
        return "detector"

    @abstractmethod
    def decode_output(self, model: nn.Module, output: Any) -> AnchorPredictions:
        """Decode the output of an eval-mode forward pass."""

    @abstractmethod
    def get_raw_output(self, output: Any) -> Tensor:
        """Return the head's undecoded values `[B, n]`, from a pass in train or eval mode."""

    @abstractmethod
    def get_stride(self, model: nn.Module) -> int:
        """Return the number of which input sides must be multiples."""

    @abstractmethod
    def get_class_names(self, model: nn.Module) -> Sequence[str]: ...


_HOSTS: list[Host] = []


def register_host[HostType: type[Host]](host_type: HostType) -> HostType:
    """Register a host class. Usable as a decorator. Later hosts take precedence."""
    _HOSTS.insert(0, host_type())
    return host_type


def get_hosts() -> list[Host]:
    return list(_HOSTS)


def find_host(model: nn.Module) -> Host:
    """Return the registered host that matches the model, or else the default one."""
    return next((host for host in _HOSTS if host.matches(model)), None) or Host()
