"""Attack a model, and report on its detector (`evaluate`) or its accuracy (`robustness`)."""

from libre_plug.evaluation.accuracy import robustness
from libre_plug.evaluation.detector import evaluate
from libre_plug.evaluation.reporting.documents import Report, Robustness, check_report_path
from libre_plug.evaluation.threats import Threat

__all__ = ["Report", "Robustness", "Threat", "check_report_path", "evaluate", "robustness"]
