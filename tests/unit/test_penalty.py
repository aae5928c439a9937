"""`penalty` in a user's training loop."""

import copy
import math
from functools import partial

import pytest
import tiny
import torch
from scipy.stats import chisquare, kstest
from torch import nn
from torch.nn.functional import cross_entropy
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import libre_plug as libre
from libre_plug.conversion.state import get_converted_model
from libre_plug.posteriors.full import draw_per_batch, draw_per_image
from libre_plug.training.perturbations import sample_recipe_noise
from libre_plug.training.shared import strategy
from libre_plug.training.weights import gradient_shaping
from libre_plug.training.weights.optimizer import compute_cosine_rate
from libre_plug.training.weights.regularizers import (
    compute_margin_loss,
    draw_distinct_pairs,
    use_first_half_statistics,
)
from libre_plug.utils.random import create_generator

for_each_recipe = pytest.mark.parametrize("recipe", ["default", "paper"])


def get_gradients(model):
    return [p.grad.clone() for p in model.parameters()]


def compute_loss(model, seed):
    return cross_entropy(model(tiny.create_images(5, seed)), torch.arange(5)) + libre.penalty(model)


def measure_fgsm_auroc(model):
    x = tiny.create_images(64, seed=999)
    clean = libre.predict(model, x)
    loss = libre.attacks.classifier_loss(
        model, clean.output.argmax(1), pixel_scale=libre.PixelScale()
    )
    attacked = libre.predict(model, libre.attacks.attack("fgsm", loss, x, eps=16 / 255))
    return libre.metrics.auroc(clean.uncertainty, attacked.uncertainty)


@pytest.mark.parametrize(
    "optimizer",
    [
        pytest.param(partial(torch.optim.SGD, lr=1e-3, momentum=0.9), id="sgd"),
        pytest.param(partial(torch.optim.AdamW, lr=3e-4), id="adamw", marks=pytest.mark.slow),
    ],
)
def test_penalty_trains_the_uncertainty_to_detect_attacks(rank, optimizer):
    model = tiny.create_converted_model(rank=rank, pixel_scale=None).train()
    assert measure_fgsm_auroc(model) < 0.75
    optimizer = optimizer(model.parameters())
    # Its own probabilities as labels put the model near an optimum, as pre-training does.
    teacher = tiny.build_model().requires_grad_(False)
    for step in range(300 if rank is None else 70):
        tiny.run_training_step(
            model, optimizer, step, labels=teacher(tiny.create_images(8, step)).softmax(1)
        )
    assert measure_fgsm_auroc(model) > 0.9


def test_shared_candidates_do_not_change_the_hosts_training():
    results = []
    for is_converted in False, True:
        model = (
            tiny.create_converted_model("dropout", rank=4)
            if is_converted
            else tiny.build_model("dropout")
        ).train()
        optimizer = torch.optim.AdamW(model.parameters())
        for step in range(5):
            loss = cross_entropy(model(tiny.create_images(5, step)), torch.arange(5))
            (loss + libre.penalty(model) if is_converted else loss).backward()
            optimizer.step()
            optimizer.zero_grad()
        results.append((libre.revert(model) if is_converted else model).state_dict())
    assert tiny.is_same_state(*results)


@for_each_recipe
def test_gradient_is_correct_with_a_grad_scaler(recipe):
    plain, scaled = (
        tiny.create_converted_model(recipe=recipe, jitter=0.1).train() for _ in range(2)
    )
    compute_loss(plain, 0).backward()
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(compute_loss(scaled, 0)).backward()
    scaler.unscale_(torch.optim.SGD(scaled.parameters()))
    assert scaler.get_scale() == 65536
    assert_close(get_gradients(scaled), get_gradients(plain))


@for_each_recipe
def test_gradient_is_correct_with_accumulation(recipe):
    separate, accumulated = (
        tiny.create_converted_model(recipe=recipe, jitter=0.1).train() for _ in range(2)
    )
    by_batch = [
        torch.autograd.grad(compute_loss(separate, i), list(separate.parameters()))
        for i in range(4)
    ]
    for i in range(4):
        (compute_loss(accumulated, i) / 4).backward()
    assert_close(
        get_gradients(accumulated), [sum(parts) / 4 for parts in zip(*by_batch, strict=True)]
    )


@for_each_recipe
def test_gradient_matches_finite_differences(recipe, monkeypatch):
    monkeypatch.setattr(gradient_shaping, "_GRADIENT_GAIN", 1.0)
    monkeypatch.setattr(gradient_shaping, "_MAX_RELATIVE_GRADIENT_NORM", math.inf)

    def compute_penalty(model):
        model(tiny.create_images(6).double())
        return libre.penalty(model)

    model = (
        tiny.create_converted_model("depthwise", C=2, recipe=recipe, jitter=0.2).double().train()
    )
    perturbed = [copy.deepcopy(model) for _ in range(2)]
    (gradient,) = torch.autograd.grad(
        compute_penalty(model), tiny.get_posterior(model).candidates[1].bias
    )
    for clone, sign in zip(perturbed, (1, -1), strict=True):
        # Opposite offsets preserve the mean feature, which sets the target variance.
        tiny.get_posterior(clone).candidates[0].bias.data -= (
            sign * 1e-4 * gradient / gradient.norm()
        )
        tiny.get_posterior(clone).candidates[1].bias.data += (
            sign * 1e-4 * gradient / gradient.norm()
        )
    measured = (compute_penalty(perturbed[0]) - compute_penalty(perturbed[1])) / 4e-4
    assert measured.item() == pytest.approx(gradient.norm().item(), rel=0.03)


def test_default_gradient_is_centred_and_bounded():
    model = tiny.create_converted_model(jitter=0.1).train()
    model(tiny.create_images(6))
    libre.penalty(model).backward()
    for group in tiny.get_posterior(model).group_parameters().values():
        gradient = torch.stack([weight.grad.flatten() for weight in group])
        assert gradient.mean(0).norm() < 1e-5 * gradient.norm()
        max_norm = 0.5 * max(group[0].norm(), 0.01 * gradient.shape[1] ** 0.5)
        assert gradient.norm() / len(gradient) ** 0.5 <= 1.001 * max_norm


def test_noisy_images_are_normalised_by_the_clean_ones_statistics():
    norm, x = tiny.build_model().stem[1], torch.randn(6, 8, 4, 4) * 3 + 1
    reference = copy.deepcopy(norm)
    reference.running_var, reference.running_mean = torch.var_mean(x[:3], (0, 2, 3), correction=0)
    with use_first_half_statistics([norm]):
        actual = norm(x)
    assert_close(actual, reference(x))
    assert_close(actual[:3], norm.train()(x[:3]))


@for_each_recipe
def test_penalty_under_autocast_preserves_running_statistics(recipe):
    model = tiny.create_converted_model(recipe=recipe).train()
    with torch.autocast("cpu"):
        model(tiny.create_images(4))
        state = tiny.clone_state(model)
        libre.penalty(model).backward()
    assert tiny.is_same_state(model.state_dict(), state)
    assert any(p.grad is not None and p.grad.any() for p in model.block.parameters())
    assert (model.stem[0].weight.grad is not None) == (recipe == "paper")


@for_each_recipe
def test_activation_checkpointing_draws_the_same_candidates_again(recipe):
    class Checkpointed(tiny.Net):
        def forward(self, x):
            return self.head(checkpoint(self.block, self.stem(x), use_reentrant=False))

    plain, wrapped = (
        tiny.create_converted_model(jitter=0.3, recipe=recipe).train() for _ in range(2)
    )
    wrapped.__class__ = Checkpointed
    for model in plain, wrapped:
        compute_loss(model, 0).backward()
    assert_close(get_gradients(wrapped), get_gradients(plain))


def test_penalty_is_returned_once_and_is_zero_in_validation(rank):
    model = tiny.create_converted_model(rank=rank).train()
    with pytest.raises(libre.StateError, match="no training forward"):
        libre.penalty(model)
    model(tiny.create_images(16))
    assert libre.penalty(model) > 0
    with pytest.raises(libre.StateError, match="once after each"):
        libre.penalty(model)
    with torch.no_grad():
        assert libre.penalty(model) == 0
    model.eval()(tiny.create_images(4))
    assert libre.penalty(model) == 0


def call_repeatedly(count, action):
    for _ in range(count):
        action()


def test_training_without_penalty_raises(rank):
    model = tiny.create_converted_model(rank=rank).train()
    with pytest.raises(libre.StateError, match=r"Add `libre\.penalty"):
        call_repeatedly(33, lambda: model(tiny.create_images(2)))


@for_each_recipe
@pytest.mark.parametrize("select_module", [lambda m: m, lambda m: m.block])
def test_an_optimizer_built_before_conversion_is_an_error(recipe, select_module):
    model = tiny.build_model().train()
    optimizer = torch.optim.SGD(select_module(model).parameters(), 1e-2)
    libre.convert(model, "block", 4, recipe=recipe)
    with pytest.raises(libre.StateError, match="Rebuild the optimizer"):
        call_repeatedly(8, lambda: tiny.run_training_step(model, optimizer))


def test_frozen_candidates_are_an_error():
    model = tiny.create_converted_model().train()
    model.block.requires_grad_(False)
    with pytest.raises(libre.StateError, match="frozen"):
        compute_loss(model, 0)


def test_a_wrong_pixel_scale_is_an_error_but_augmentation_is_not(rank):
    model = tiny.create_converted_model(rank=rank).train()
    model(tiny.create_images(4) * 1.3 - 0.1)
    assert libre.penalty(model).isfinite()
    model(tiny.create_images(4) * 255)
    with pytest.raises(libre.InputError, match="far outside"):
        libre.penalty(model)


def update_moving_average(ema, model):
    """Update a moving average as the YOLO trainers do."""
    for key, x in ema.state_dict().items():
        if x.is_floating_point():
            x.lerp_(model.state_dict()[key], 0.001)


@pytest.mark.parametrize("host", ["state_dict", "swa_utils"])
def test_ema_copy_and_its_half_checkpoint_get_the_exact_fit(host):
    model = tiny.create_converted_model(rank=4).train()
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.999), use_buffers=True)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    for step in range(9):
        tiny.run_training_step(model, optimizer, step)
        if host == "swa_utils":
            average.update_parameters(model)
        else:
            update_moving_average(average.module, model)
        if step == 2:
            unrelated_copy, earlier_directions = (
                copy.deepcopy(model),
                model.block.libre_directions.clone(),
            )
    stored = copy.deepcopy(average.module).half()
    assert torch.equal(stored.block.libre_directions, model.block.libre_directions)
    assert torch.equal(stored.block.libre_head_weight, model.block.libre_head_weight)
    assert torch.equal(unrelated_copy.state_dict()["block.libre_directions"], earlier_directions)
    assert not torch.equal(earlier_directions, model.block.libre_directions)


def test_restored_fit_is_not_replaced_by_one_with_fewer_samples():
    model = tiny.create_converted_model(rank=4).train()
    model.load_state_dict(tiny.create_refined_model(rank=4).state_dict())
    restored, optimizer = (
        model.block.libre_directions.clone(),
        torch.optim.SGD(model.parameters(), 1e-3),
    )
    for seed in range(7):  # Each adds 4 to the 32 samples of the restored fit.
        tiny.run_training_step(model, optimizer, seed, batch_size=4)
    assert torch.equal(model.block.libre_directions, restored)
    tiny.run_training_step(model, optimizer, 7, batch_size=4)
    assert not torch.equal(model.block.libre_directions, restored)


def test_full_buffer_updates_every_fourth_step(monkeypatch):
    monkeypatch.setattr(strategy, "MAX_SAMPLE_COUNT", 32)
    model, fit_steps = tiny.create_converted_model(rank=4).train(), []
    context = get_converted_model(model).context
    monkeypatch.setattr(strategy, "fit_scorer", lambda *_: fit_steps.append(context.step) or 1.0)
    for seed in range(24):
        model(tiny.create_images(4, seed))
        libre.penalty(model)
    assert fit_steps == [4, 6, 8, 16, 24]


def test_param_groups_follow_the_paper():
    model = tiny.create_converted_model(C=4)
    candidates, trunk = torch.optim.SGD(libre.param_groups(model, weight_decay=0.4)).param_groups
    assert (candidates["lr"], candidates["weight_decay"]) == (1e-3, 0.1)
    assert (trunk["lr"], trunk["weight_decay"]) == (1e-4, 0.4)
    assert set(candidates["params"]) == set(model.block.parameters())
    assert set(trunk["params"]) == set(model.parameters()) - set(model.block.parameters())


def test_cosine_rate_matches_torch():
    optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))], 1e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10, 1e-4)
    for step in range(11):
        assert compute_cosine_rate(step / 10, 1e-3, 1e-4) == pytest.approx(
            schedule.get_last_lr()[0]
        )
        optimizer.step()
        schedule.step()


def test_draws_of_equations_7_8_and_10():
    assert len(draw_per_batch(20, 50, create_generator(0)).unique()) == 1
    assert chisquare(draw_per_image(5, 5000, create_generator(0)).bincount()).pvalue > 0.01
    first, second = draw_distinct_pairs(4, 6000, create_generator(0))
    counts = (4 * first + second).bincount(minlength=16).view(4, 4)
    assert counts.diagonal().sum() == 0
    assert chisquare(counts[counts > 0]).pvalue > 0.01


def test_one_candidate_per_batch_is_an_option():
    model = tiny.create_converted_model(recipe=libre.Recipe("paper", draw="batch")).train()
    model(tiny.create_images(16)).sum().backward()
    assert sum(bool(c.conv1.weight.grad.any()) for c in tiny.get_posterior(model).candidates) == 1


def test_noise_of_equation_9():
    like = torch.zeros(2, 3, 32, 32)
    sharp, blurred = (
        sample_recipe_noise(like, libre.Recipe(noise=(0.1, 0.1), blur=blur), create_generator(3))
        for blur in (0, 1)
    )
    assert kstest(sharp.flatten(), "uniform", (-0.1, 0.2)).pvalue > 0.01
    assert blurred.diff().std() < 0.5 * sharp.diff().std()


def test_margin_of_equation_10():
    pair = torch.randn(2, 50, 7) * torch.rand(50, 1)
    published = (pair[0] - pair[1]).square().mean(1).clamp_max(0.5).mean()
    assert_close(compute_margin_loss(pair.var(0).mean(1), 0.5), 0.5 - published)
