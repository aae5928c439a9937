"""A reference for every posterior: a plain loop over candidates, on the unconverted architecture.

It takes a converted model's tensors, config and random numbers, and runs none of its forward code.
"""

import copy

import torch
from torch import nn
from torch.func import functional_call

from libre_plug.conversion.state import get_converted_model
from libre_plug.utils.random import RandomPurpose, create_generator


class CandidateLoop(nn.Module):
    """Returns the candidates' mean feature, or that of candidate `index`, and stores `variance`."""

    def __init__(self, plain_block, posterior, index=None):
        super().__init__()
        self.plain_block, self.posterior, self.index = plain_block, posterior, index
        self.tensors = posterior.block.state_dict(keep_vars=True)

    def forward(self, *args, **kwargs):
        features = self.compute_features(*args, **kwargs)
        self.variance = features.var(0).flatten(1).mean(1)
        return features.mean(0) if self.index is None else features[self.index].clone()

    def compute_features(self, x, *args, **kwargs):
        config = self.posterior.config
        run = getattr(self, f"run_{config.kind}")
        return torch.stack([run(i, x.clone(), *args, **kwargs) for i in range(config.C)])

    def run_shared(self, index, *args, **kwargs):
        """Candidate c is `z + Q diag(s_c) A z`, with s standardized over the candidates."""
        z = self.plain_block(*args, **kwargs).movedim(self.posterior.spec.axis, -1)
        directions = self.tensors["libre_directions"].to(z)
        generator = create_generator(self.posterior.seed, RandomPurpose.POSTERIOR)
        basis = torch.linalg.qr(torch.randn(directions.T.shape, generator=generator)).Q.to(z)
        scales = torch.randn(self.posterior.config.C, 1, len(directions), generator=generator).to(z)
        scales = (scales - scales.mean(0)) / scales.std(0)
        feature = z + (z @ directions.T * scales[index, 0]) @ basis.T
        return feature.movedim(-1, self.posterior.spec.axis)

    def run_full(self, index, *args, **kwargs):
        prefix = f"{self.posterior.copies_path}.{index}." if index else ""
        tensors = {key: self.tensors[prefix + key] for key in self.plain_block.state_dict()}
        return functional_call(self.plain_block, tensors, args, kwargs)

    def run_mean_field(self, index, *args, **kwargs):
        posterior, offsets = self.posterior, self.tensors["libre_spread"]
        noise = posterior.normal_table.get_window(offsets, posterior.seed, (0, index))
        weights, start = {}, 0
        for key, log_std in zip(posterior.config.weights, self.tensors["libre_start"], strict=True):
            mean = self.tensors[key]
            part = slice(start, start := start + mean.numel())
            weights[key] = mean + ((log_std + offsets[part]).exp() * noise[part]).view(mean.shape)
        return functional_call(self.plain_block, weights, args, kwargs)

    def run_dropout(self, index, x, *args, **kwargs):
        rate, generator = (
            self.posterior.config.rate,
            create_generator(self.posterior.seed, 1, index),
        )
        is_kept = torch.rand(x.shape[1:], generator=generator) >= rate
        return self.plain_block(x * is_kept.to(x) / (1 - rate), *args, **kwargs)


def build_reference(model, plain, index=None):
    """Return a copy of `plain` on the tensors of `model`, and its loop at each converted block."""
    reference, state, loops = copy.deepcopy(plain), model.state_dict(keep_vars=True), []
    reference.to(next(model.parameters()).device, next(model.parameters()).dtype)
    reference.load_state_dict({key: state[key] for key in plain.state_dict()}, assign=True)
    for path, posterior in get_converted_model(model).state.posteriors.items():
        loops.append(loop := CandidateLoop(reference.get_submodule(path), posterior, index))
        if path:
            reference.set_submodule(path, loop)
        else:
            reference = loop
    return reference, loops
