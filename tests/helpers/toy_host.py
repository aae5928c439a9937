"""A host that is defined outside the package. Importing this module registers it.

It builds a model by the name "toy/regressor", whose detector is stored by `save`, and it has a
checkpoint format of its own with the suffix ".toy".
"""

from pathlib import Path

import torch
from torch import nn

import libre_plug as libre
from libre_plug.conversion.host import HostCheckpoint

ARCHITECTURE, SIDE = "toy/regressor", 16


class ToyRegressor(nn.Module):
    """Maps an image to one positive number, such as a count of objects."""

    def __init__(self):
        super().__init__()
        self.early = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU())
        self.late = nn.Sequential(nn.Conv2d(8, 8, 3, 2), nn.Tanh())

    def forward(self, x):
        return 100 * self.late(self.early(x)).mean((1, 2, 3)).abs()


@libre.register_host
class ToyHost(libre.Host):
    def matches(self, model):
        return isinstance(model, ToyRegressor)

    def get_defaults(self, model):
        options = {
            "task": "counting",
            "architecture": ARCHITECTURE,
            "pixel_scale": libre.PixelScale(),
            "preprocessing": libre.Preprocessing(SIDE, SIDE),
        }
        return libre.HostDefaults(["early", "late"], options=options)

    def matches_source(self, source):
        return source == ARCHITECTURE

    def read_checkpoint(self, source, options):
        return HostCheckpoint(ToyRegressor().eval())

    def load_model(self, path, config):
        return libre.load(ToyRegressor(), path) if config.architecture == ARCHITECTURE else None


@libre.register_host
class ToyFileHost(ToyHost):
    checkpoint_suffix = ".toy"

    def matches_source(self, source):
        return Path(source).suffix == self.checkpoint_suffix

    def read_checkpoint(self, source, options):
        record = torch.load(source, weights_only=False)
        return HostCheckpoint(record["model"].eval(), record=record)

    def write_checkpoint(self, checkpoint, path):
        torch.save(checkpoint.record | {"model": checkpoint.model}, path)
