"""The attack loop. Each named attack is an entry of `ATTACKS`."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Generator, Tensor

from libre_plug.attacks import gradients
from libre_plug.attacks.gradients import GradientEstimator, Loss, ModelLoss
from libre_plug.attacks.guard import prevent_side_effects
from libre_plug.attacks.norms import NORMS, normalize_mean_magnitude
from libre_plug.attacks.orthogonal import OrthogonalGradient
from libre_plug.data.pixels import PixelScale, check_batch
from libre_plug.errors import InputError
from libre_plug.utils.random import create_generator
from libre_plug.utils.records import to_python_scalar


@dataclass(frozen=True)
class Attack:
    """The configuration of one attack.

    Attributes:
        gradient: The gradient estimator. None selects Orthogonal PGD's, which needs a detector.
        momentum: The decay μ of Eq. 14.
        adam: If set, take Adam steps at this learning rate instead of steps of a fixed length.
        eot: The default number of gradients that a step averages.
    """

    norm: str = "linf"
    one_step: bool = False
    random_start: bool = False
    gradient: GradientEstimator | None = gradients.compute_gradient
    momentum: float = 0.0
    adam: float | None = None
    eot: int = 1


ATTACKS = {
    "fgsm": Attack(one_step=True),  # Eq. 11
    "bim": Attack(),  # Eq. 13
    "pgd": Attack(random_start=True),
    "mim": Attack(momentum=1.0),  # Eq. 14 and 15
    "dim": Attack(momentum=1.0, gradient=gradients.compute_diverse_input_gradient),
    "tim": Attack(momentum=1.0, gradient=gradients.compute_smoothed_gradient),
    "spsa": Attack(gradient=gradients.estimate_spsa_gradient, adam=0.01),
    "fgsm-l2": Attack("l2", one_step=True),  # Eq. 12
    "bim-l2": Attack("l2"),
    "pgd-l2": Attack("l2", random_start=True),
    "eot-fgsm": Attack(one_step=True, gradient=gradients.compute_affine_gradient, eot=30),
    "eot-pgd": Attack(random_start=True, gradient=gradients.compute_affine_gradient, eot=30),
    "orthogonal-pgd": Attack(gradient=None),
}


def attack(
    name: str | Attack,
    loss: Loss,
    images: Tensor,
    *,
    eps: float,
    steps: int = 20,
    step_size: float | None = None,
    eot: int | None = None,
    detector: Loss | None = None,
    seed: int = 0,
) -> Tensor:
    """Return images within `eps` of `images` that maximise `loss`, not rounded to 8 bits.

    Modules that `loss` calls run in eval mode, and keep their weights, gradients and modes.

    Args:
        name: A key of `ATTACKS`, or a custom `Attack`.
        loss: Maps pixels `[B, ...]` to one value per image. It applies any normalisation itself.
        images: Pixels in [0, 1].
        eps: The budget, in the same units, such as `4 / 255`. For l2 it bounds `|δ| / sqrt(d)`.
        steps: The number of iterations. One-step attacks ignore it.
        step_size: By default the paper's 1/255, or more if `steps` could not reach `eps`.
        eot: The number of gradients to average per step, for a stochastic loss or attack. By
            default 30 for the eot- attacks and 1 for the others.
        detector: For "orthogonal-pgd", the score to minimise. It is called right after `loss` on
            the same images, so it may read that forward. `loss` must be > 0 exactly on success.
        seed: Seeds the attack's own random draws.
    """
    config = get_attack(name)
    eps, steps, step_size = map(to_python_scalar, (eps, steps, step_size))
    eot = config.eot if eot is None else eot
    check_batch(images, PixelScale())
    check_budget(eps)
    check_minimum(1, steps=steps, eot=eot)
    if step_size is not None and not 0 < step_size < math.inf:
        raise InputError(f"step_size must be finite and > 0, got {step_size}.")
    if (config.gradient is None) != (detector is not None):
        raise InputError('"orthogonal-pgd" needs detector=, and no other attack takes it.')
    if eps == 0:
        return images.detach().clone()
    if config.one_step:
        steps, step_size = 1, eps
    step_size = step_size or config.adam or min(eps, max(1 / 255, 1.25 * eps / steps))
    norm, generator = NORMS[config.norm], create_generator(seed)
    orthogonal = OrthogonalGradient(detector or loss)
    estimator, objective = config.gradient or orthogonal, _cast_inputs(loss, images.dtype)
    with prevent_side_effects([loss, detector] if detector else [loss]):
        clean = images.detach().to(torch.promote_types(images.dtype, torch.float32), copy=True)
        current, compute_direction = clean, _create_step_rule(config)
        if config.random_start:
            current = (clean + eps * norm.sample(clean.shape, generator).to(clean)).clamp(0, 1)
        for _ in range(steps):
            gradient = _average_gradients(estimator, objective, current, generator, eot)
            step = step_size * compute_direction(gradient)
            current = (clean + norm.project(current + step - clean, eps)).clamp(0, 1)
        if detector:
            current = orthogonal.select_best_iterate(objective, current)
    return current.to(images.dtype)


def get_attack(name: str | Attack) -> Attack:
    if isinstance(name, Attack):
        return name
    if name not in ATTACKS:
        raise InputError(f"There is no attack {name!r}. Choose from {', '.join(ATTACKS)}.")
    return ATTACKS[name]


def check_budget(eps: float) -> None:
    if not 0 <= eps <= 1:
        raise InputError(
            f"eps must be in [0, 1] pixel units, got {eps}. For 4 grey levels pass 4 / 255."
        )


def check_minimum(minimum: int, **parameters: int) -> None:
    for name, value in parameters.items():
        if value < minimum:
            raise InputError(f"{name} must be >= {minimum}, got {value}.")


def _cast_inputs(loss: Loss, dtype: torch.dtype) -> Loss:
    """Iterates are at least float32, and `loss` takes the dtype of the caller's images."""
    if isinstance(loss, ModelLoss):
        return replace(loss, function=_cast_inputs(loss.function, dtype))
    return lambda x: loss(x.to(dtype))


def _average_gradients(
    estimator: GradientEstimator, loss: Loss, x: Tensor, generator: Generator, count: int
) -> Tensor:
    """Expectation over transformation: return the mean gradient over `count` random draws."""
    total = estimator(loss, x, generator)
    for _ in range(count - 1):
        total = total + estimator(loss, x, generator)
    return total if count == 1 else total / count


def _create_step_rule(config: Attack) -> Callable[[Tensor], Tensor]:
    """Return a stateful function that maps each successive gradient to a step of length near 1."""
    velocity: Tensor | float = 0.0
    second_moment: Tensor | float = 0.0
    t = 0

    def compute_steepest_step(gradient: Tensor) -> Tensor:
        nonlocal velocity
        if config.momentum:
            velocity = gradient = normalize_mean_magnitude(gradient) + config.momentum * velocity
        return NORMS[config.norm].steepest(gradient)

    def compute_adam_step(gradient: Tensor) -> Tensor:
        nonlocal velocity, second_moment, t
        t += 1
        velocity = 0.1 * gradient + 0.9 * velocity
        second_moment = 0.001 * gradient.square() + 0.999 * second_moment
        return velocity / (1 - 0.9**t) / ((second_moment / (1 - 0.999**t)).sqrt() + 1e-8)

    return compute_adam_step if config.adam else compute_steepest_step
