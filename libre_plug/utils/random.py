"""Private CPU random streams. Stored detectors depend on them, so their values must not change."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from enum import IntEnum

import numpy as np
import torch
from torch import Generator, Tensor


class RandomPurpose(IntEnum):
    """A component of a generator's key, which keeps streams with the same seed independent."""

    POSTERIOR = 1
    PENALTY = 2
    REFINEMENT_BATCH = 3
    GLOBAL_SEED = 4
    AUGMENTATION = 5
    ATTACK_TARGET = 6
    FACE_ORDER = 7


def create_generator(*key: int) -> Generator:
    """Return a CPU generator whose state depends only on `key`."""
    seed = np.random.SeedSequence([int(part) % 2**64 for part in key]).generate_state(1)[0]
    return Generator().manual_seed(int(seed))


def draw_uniform(shape: Sequence[int], generator: Generator) -> Tensor:
    """Draw from U(0, 1) in float32 on the CPU, whatever torch's default dtype and device."""
    return torch.rand(shape, generator=generator, dtype=torch.float32, device="cpu")


def draw_normal(shape: Sequence[int], generator: Generator) -> Tensor:
    """Draw from N(0, 1) in float32 on the CPU, whatever torch's default dtype and device."""
    return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")


def sample_gaussian(like: Tensor, generator: Generator) -> Tensor:
    """Draw from N(0, 1) with the shape, dtype and device of `like`."""
    return draw_normal(like.shape, generator).to(like)


def draw_integers(high: int, shape: Sequence[int], generator: Generator | None) -> Tensor:
    """Draw from 0 to `high - 1` on the CPU, whatever torch's default device."""
    return torch.randint(high, tuple(shape), generator=generator, device="cpu")


def draw_permutation(count: int, generator: Generator) -> Tensor:
    """Draw an order of `count` indices on the CPU, whatever torch's default device."""
    return torch.randperm(count, generator=generator, device="cpu")


def fork_global_generators(device: torch.device) -> AbstractContextManager[None]:
    """Restore the global generators of the CPU and of `device` on exit, and touch no others."""
    devices = [] if device.type == "cpu" else [device]
    return torch.random.fork_rng(devices, device_type=device.type)


def seed_global_generators(device: torch.device, *key: int) -> None:
    """Seed the generators that loaders and layers use. Call it under `fork_global_generators`."""
    seed = create_generator(*key, RandomPurpose.GLOBAL_SEED).initial_seed()
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        state = Generator(device).manual_seed(seed).get_state()
        torch.get_device_module(device).set_rng_state(state, device)
