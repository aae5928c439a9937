"""Tiny models and images. Stored pickles refer to this module and its classes by name."""

import io
import pickle
from functools import cache

import torch
from torch import nn
from torchvision.models.convnext import CNBlock
from torchvision.models.resnet import BasicBlock
from torchvision.models.swin_transformer import SwinTransformerBlock
from torchvision.ops import Permute

import libre_plug as libre
from libre_plug.conversion.state import get_converted_model

SIDE, CLASSES = 16, 5


def create_images(count, seed=0, side=SIDE):
    """Return smooth 8-bit images, whose low high-frequency energy resembles a photograph's."""
    coarse = torch.rand(count, 3, 4, 4, generator=torch.Generator().manual_seed(seed))
    return (nn.functional.interpolate(coarse, side, mode="bilinear") * 255).round() / 255


class Net(nn.Module):
    def __init__(self, block, width=8, before=None, after=None):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.ReLU())
        self.before, self.block, self.after = before or nn.Identity(), block, after or nn.Identity()
        self.head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, CLASSES))

    def forward(self, x):
        return self.head(self.after(self.block(self.before(self.stem(x)))))


class Skip(Net):
    """A skip connection bypasses the block."""

    def forward(self, x):
        x = self.stem(x)
        return self.head(x + self.block(x))


class Scale(nn.Conv2d):
    def forward(self, x, gain=1.0, *, shift=None):
        return super().forward(x) * gain + (0 if shift is None else shift)


class Extras(Net):
    """The block takes a per-image argument, and a keyword that is not per-image."""

    def forward(self, x):
        gain, shift = x.mean((1, 2, 3), keepdim=True), x.new_ones(8, 1, 1)
        return self.head(self.block(self.stem(x), gain, shift=shift))


def build_conv(**options):
    return nn.Conv2d(8, 8, 3, padding=1, **options)


def _build_tokens_model():
    block = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.3, batch_first=True)
    before = nn.Sequential(nn.Flatten(2), Permute([0, 2, 1]))
    return Net(
        block, before=before, after=nn.Sequential(Permute([0, 2, 1]), nn.Unflatten(2, (8, 8)))
    )


def _build_swin_model():
    block = SwinTransformerBlock(12, 2, [4, 4], [2, 2], stochastic_depth_prob=0.5)
    before = nn.Sequential(nn.Conv2d(8, 12, 1), Permute([0, 2, 3, 1]))
    return Net(block, 12, before, Permute([0, 3, 1, 2]))


def _build_mlp_model():
    layers = nn.Flatten(), nn.Linear(3 * SIDE**2, 12), nn.Tanh(), nn.Linear(12, CLASSES)
    return nn.Sequential(*layers)


# Name: (factory, block selector).
MODEL_FACTORIES = {
    "residual": (lambda: Net(BasicBlock(8, 8)), "block"),
    "depthwise": (lambda: Net(build_conv(groups=8, padding_mode="reflect")), "block"),
    "relu after": (lambda: Net(build_conv(), after=nn.ReLU(inplace=True)), "block"),
    "writes input": (
        lambda: Net(
            nn.Sequential(nn.LeakyReLU(0.5, inplace=True), build_conv()), before=build_conv()
        ),
        "block",
    ),
    "dropout": (
        lambda: Net(nn.Sequential(build_conv(), nn.BatchNorm2d(8), nn.Dropout(0.5))),
        "block",
    ),
    "convnext": (lambda: Net(CNBlock(8, 1.0, 0.5)), "block"),
    "tokens": (_build_tokens_model, "block"),
    "swin": (_build_swin_model, "block"),
    "mlp": (_build_mlp_model, "1"),
    "skip": (lambda: Skip(build_conv()), "block"),
    "extras": (lambda: Extras(Scale(8, 8, 1)), "block"),
    "several": (lambda: Net(BasicBlock(8, 8), after=build_conv()), ["stem", "block", "after"]),
}


# Name: the keywords of `convert` that select the posterior.
POSTERIOR_OPTIONS = {
    "shared": {"rank": 4},
    "full": {},
    "mean_field": {"posterior": "mean_field", "dataset_size": 50},
    "dropout": {"posterior": "dropout"},
}


def build_model(name="residual", seed=0):
    """Return a plain model in eval mode, with BatchNorm statistics estimated from images."""
    torch.manual_seed(seed)
    model = MODEL_FACTORIES[name][0]()
    with torch.no_grad():
        for i in range(20):
            model(create_images(16, 100 + i))
    return model.eval()


def create_converted_model(name="residual", C=4, **options):
    options.setdefault("pixel_scale", libre.PixelScale())
    options.setdefault("example", create_images(1))  # Trial inputs are much larger, and slower.
    return libre.convert(build_model(name), MODEL_FACTORIES[name][1], C, **options)


@cache
def _serialize_refined_model(name, rank, **options):
    model = create_converted_model(name, rank=rank, **options)
    if options.get("posterior") != "dropout":  # Dropout has nothing to refine.
        libre.refine(model, create_images(16), steps=None if rank else 6)
    return pickle.dumps(model)


def create_refined_model(name="residual", rank=None, **options):
    """Return a new copy of a refined model. Refinement runs once per combination of arguments."""
    return pickle.loads(_serialize_refined_model(name, rank, **options))


def create_calibrated_model(name="residual", rank=None, **options):
    model = create_refined_model(name, rank, **options)
    libre.calibrate(model, create_images(39, seed=1))
    return model


def get_posterior(model, name="block"):
    return get_converted_model(model).state.posteriors[name]


def copy_by_pickle(model):
    torch.save(model, buffer := io.BytesIO())
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)


def is_same_state(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[k], second[k]) for k in first)


def clone_state(model):
    return {key: tensor.clone() for key, tensor in model.state_dict().items()}


def run_training_step(model, optimizer, seed=0, batch_size=8, labels=None):
    """Run one optimizer step on cross-entropy plus `penalty`, and return the loss."""
    device = next(model.parameters()).device
    labels = torch.arange(batch_size) % CLASSES if labels is None else labels
    logits = model(create_images(batch_size, seed).to(device))
    loss = nn.functional.cross_entropy(logits, labels.to(device)) + libre.penalty(model)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.item()
