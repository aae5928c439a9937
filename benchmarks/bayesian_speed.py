"""A mean-field DenseNet-121 compared with torchbnn and bayesian-torch, at 32 px.

Install the peers with: pip install --no-deps torchbnn==1.2 bayesian-torch==0.5.0
"""

from functools import partial

import torch
import torchbnn
from bayesian_torch.models.dnn_to_bnn import dnn_to_bnn, get_kl_loss
from common import initialize_benchmark, measure_median_times, print_table
from torch import nn
from torch.nn.functional import cross_entropy

import libre_plug as libre
from libre_plug.adapters.bdav import PRESETS, build_densenet121

DRAW_COUNT, EOT_DRAW_COUNT = 20, 30


def convert_with_torchbnn(module):
    for name, layer in module.named_children():
        if isinstance(layer, nn.Conv2d):
            sizes = (
                layer.in_channels,
                layer.out_channels,
                layer.kernel_size,
                layer.stride,
                layer.padding,
            )
            setattr(module, name, torchbnn.BayesConv2d(0, 0.1, *sizes, bias=False))
        elif isinstance(layer, nn.BatchNorm2d):
            setattr(module, name, torchbnn.BayesBatchNorm2d(0, 0.1, layer.num_features))
        elif isinstance(layer, nn.Linear):
            setattr(
                module, name, torchbnn.BayesLinear(0, 0.1, layer.in_features, layer.out_features)
            )
        else:
            convert_with_torchbnn(layer)
    return module


def convert_with_bayesian_torch(model):
    """bayesian-torch leaves BatchNorm deterministic, so it does slightly less work."""
    options = {"prior_mu": 0, "prior_sigma": 0.1, "posterior_mu_init": 0, "posterior_rho_init": -5}
    dnn_to_bnn(model, options | {"type": "Reparameterization", "moped_enable": False})
    return model


@torch.enable_grad()
def run_training_step(model, kl, optimizer, x, y):
    optimizer.zero_grad()
    (cross_entropy(model.train()(x), y) + kl(model)).backward()
    optimizer.step()


def predict_mean_probabilities(model, x):
    return torch.stack([model(x).softmax(1) for _ in range(DRAW_COUNT)]).mean(0)


@torch.enable_grad()
def run_eot_step(model, x, y):
    x = x.clone().requires_grad_()
    return sum(
        torch.autograd.grad(cross_entropy(model(x), y), x)[0] for _ in range(EOT_DRAW_COUNT)
    ).sign()


def main():
    initialize_benchmark(__doc__, with_data_argument=False).parse_args()
    libre_model = PRESETS["BNN-DenseNet"].build(10, C=DRAW_COUNT)
    conversions = {"torchbnn": convert_with_torchbnn, "bayesian-torch": convert_with_bayesian_torch}
    peers = {name: convert(build_densenet121(10)) for name, convert in conversions.items()}
    models = [build_densenet121(10), libre_model, *peers.values()]
    # All keep the default memory format, since torchbnn's KL term fails in channels-last.
    x, y = torch.rand(128, 3, 32, 32), torch.randint(10, (128,))
    kl_terms = [lambda _: 0, libre.penalty, torchbnn.BKLLoss(), get_kl_loss]
    cases = {
        "Training step, batch 128": [
            partial(run_training_step, model, kl, torch.optim.Adam(model.parameters(), 1e-5), x, y)
            for model, kl in zip(models, kl_terms, strict=True)
        ]
    }
    for B in 1, 32:
        loss = libre.attacks.classifier_loss(libre_model, y[:B], draws=1)
        cases[f"{DRAW_COUNT}-draw prediction, batch {B}"] = [
            partial(predict_mean_probabilities, models[0], x[:B]),
            lambda B=B: libre.predict(libre_model, x[:B], candidates=True).probabilities,
            *(partial(predict_mean_probabilities, peer, x[:B]) for peer in peers.values()),
        ]
        cases[f"EOT step of {EOT_DRAW_COUNT} draws, batch {B}"] = [
            partial(run_eot_step, models[0], x[:B], y[:B]),
            partial(libre.attacks.attack, "fgsm", loss, x[:B], eps=0.03, eot=EOT_DRAW_COUNT),
            *(partial(run_eot_step, peer, x[:B], y[:B]) for peer in peers.values()),
        ]
    rows = []
    for name, calls in cases.items():
        for model in models:
            model.eval()
        rows.append(
            [name, *(f"{t * 1e3:.0f}" for t in measure_median_times(calls, 25, min_rounds=2))]
        )
    print_table(["Time in ms", "Plain, same pass count", "libre_plug", *peers], rows)


if __name__ == "__main__":
    main()
