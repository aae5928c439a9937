"""Let an existing PyTorch vision model say that its input has been tampered with."""

from libre_plug import attacks, metrics, migration
from libre_plug.adapters import builtin_hosts  # noqa: F401 - registers them.
from libre_plug.conversion.config import Recipe
from libre_plug.conversion.convert import attach, convert, revert
from libre_plug.conversion.host import Host, HostDefaults, register_host
from libre_plug.conversion.summary import summary
from libre_plug.data.images import Preprocessing
from libre_plug.data.pairs import Pairs
from libre_plug.data.pixels import PixelScale
from libre_plug.errors import CheckpointError, ConversionError, InputError, LibreError, StateError
from libre_plug.evaluation import Report, Robustness, Threat, evaluate, robustness
from libre_plug.inference.calibration import calibrate
from libre_plug.inference.checkpoint import load, save
from libre_plug.inference.export import export_onnx
from libre_plug.inference.prediction import Prediction, Verdict, predict, uncertainty, verdict
from libre_plug.posteriors import Prior
from libre_plug.scoring.calibration import Calibration
from libre_plug.tasks import Task, register_task
from libre_plug.training.adversarial import Adversary
from libre_plug.training.penalty import penalty
from libre_plug.training.refine import refine
from libre_plug.training.weights.optimizer import param_groups

__version__ = "0.4.0"

__all__ = [
    "Adversary", "Calibration", "CheckpointError", "ConversionError", "Host", "HostDefaults",
    "InputError", "LibreError", "Pairs", "PixelScale", "Prediction", "Preprocessing", "Prior",
    "Recipe", "Report", "Robustness", "StateError", "Task", "Threat", "Verdict", "attach",
    "attacks", "calibrate", "convert", "evaluate", "export_onnx", "load", "metrics",
    "param_groups", "penalty", "predict", "refine", "register_host", "register_task", "revert",
    "robustness", "save", "summary", "uncertainty", "verdict",
]  # fmt: skip

migration.register_upgrades()
