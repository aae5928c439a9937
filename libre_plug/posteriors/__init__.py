"""The posteriors. Each has a frozen config, and a class that runs one block's candidates."""

from libre_plug.posteriors.base import BlockSpec, Posterior, PosteriorConfig
from libre_plug.posteriors.dropout import DropoutConfig
from libre_plug.posteriors.full import FullConfig
from libre_plug.posteriors.gaussians import Prior
from libre_plug.posteriors.mean_field import MeanFieldConfig
from libre_plug.posteriors.shared import SharedConfig

__all__ = ["BlockSpec", "Posterior", "PosteriorConfig", "Prior"]

CONFIG_TYPES: dict[str, type[PosteriorConfig]] = {
    config_type.kind: config_type
    for config_type in (SharedConfig, FullConfig, MeanFieldConfig, DropoutConfig)
}
