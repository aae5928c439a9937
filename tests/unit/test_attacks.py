import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import cross_entropy

import libre_plug as libre
from libre_plug.attacks import ATTACKS, attack, classifier_loss, gradients
from libre_plug.utils.random import create_generator

parametrize_attacks = pytest.mark.parametrize("name", ATTACKS)


def run_attack(name, loss, images, **options):
    if name == "orthogonal-pgd":
        options["detector"] = lambda x: x.square().flatten(1).sum(1)
    return attack(name, loss, images, **{"steps": 2, **options})


def sum_pixels(x):
    return x.flatten(1).sum(1)


@parametrize_attacks
@given(
    eps=st.floats(0, 1, width=32),
    shape=st.tuples(
        st.integers(1, 3), st.sampled_from([1, 3]), st.integers(1, 24), st.integers(1, 9)
    ),
    gain=st.sampled_from([0, 1e-30, 1, 1e12]),
    step_size=st.none() | st.floats(1e-3, 2),
    seed=st.integers(0, 99),
)
def test_budget_and_pixel_range_hold(name, eps, shape, gain, step_size, seed):
    x = (torch.rand(shape, generator=create_generator(seed)) * 1.4 - 0.2).clamp(0, 1)
    weights = gain * torch.randn(shape, generator=create_generator(seed, 1))
    adversarial = run_attack(
        name, lambda x: sum_pixels(x.sin() * weights), x, eps=eps, step_size=step_size, seed=seed
    )
    delta = (adversarial - x).flatten(1)
    length = delta.square().mean(1).sqrt() if name.endswith("l2") else delta.abs().amax(1)
    assert length.max() <= eps + 1e-6
    assert 0 <= adversarial.min() <= adversarial.max() <= 1


@parametrize_attacks
def test_budget_zero_returns_the_input(name):
    x = torch.rand(2, 3, 8, 8)
    adversarial = run_attack(name, sum_pixels, x, eps=0)
    assert torch.equal(adversarial, x)
    assert adversarial is not x


@parametrize_attacks
def test_zero_gradients_stay_finite(name):
    x = tiny.create_images(2)
    adversarial = run_attack(name, lambda x: sum_pixels(x * 0), x, eps=0.1)
    assert adversarial.isfinite().all()
    assert ATTACKS[name].random_start or torch.equal(adversarial, x)


@pytest.mark.parametrize("side", [8, 64])
def test_l2_budget_is_normalised_by_size(side):
    x = torch.full((1, 3, side, side), 0.5)
    assert (attack("fgsm-l2", sum_pixels, x, eps=0.1) - x).norm() == pytest.approx(
        0.1 * x.numel() ** 0.5, rel=1e-4
    )


@parametrize_attacks
@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_attack_raises_opaque_loss_without_side_effects(name, context):
    model, x = tiny.build_model("dropout").train(), tiny.create_images(4)
    model.head.eval()
    state, modes, rng = (
        tiny.clone_state(model),
        [m.training for m in model.modules()],
        torch.get_rng_state(),
    )
    with context():
        labels = torch.arange(4)

        def compute_loss(x):
            return cross_entropy(model(x), labels, reduction="none")

        adversarial = run_attack(name, lambda x: compute_loss(x) - 99, x, eps=0.05, steps=5)
    assert tiny.is_same_state(model.state_dict(), state)
    assert [m.training for m in model.modules()] == modes
    assert all(p.grad is None for p in model.parameters())
    assert torch.equal(torch.get_rng_state(), rng)
    after, before = (
        cross_entropy(model.eval()(y.clone()), torch.arange(4)) for y in (adversarial, x)
    )
    assert after > before


def test_builtin_loss_holds_eval_mode_without_global_hook(monkeypatch):
    monkeypatch.delattr(torch.nn.modules.module, "register_module_forward_pre_hook")
    model, x = tiny.build_model("dropout").train(), tiny.create_images(4)
    model.head.eval()
    state, modes = tiny.clone_state(model), [m.training for m in model.modules()]
    loss = classifier_loss(model, torch.arange(4), pixel_scale=libre.PixelScale())
    adversarial = attack("pgd", loss, x, eps=0.05, steps=3)
    assert loss(adversarial).sum() > loss(x).sum()
    assert torch.equal(loss(x), loss(x))
    assert tiny.is_same_state(model.state_dict(), state)
    assert [m.training for m in model.modules()] == modes


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"name": "PDG"}, "Choose from fgsm"),
        ({"images": tiny.create_images(2) * 4 - 2}, "Attacks take plain pixels"),
        ({"images": tiny.create_images(2) * torch.nan}, "NaN"),
        ({"eps": 4}, "4 / 255"),
        ({"steps": 0}, "steps must be >= 1, got 0"),
        ({"eot": 0}, "eot must be >= 1, got 0"),
        ({"step_size": -1}, "step_size must be finite and > 0, got -1"),
        ({"loss": torch.sum}, "one value per image"),
        ({"loss": lambda x: sum_pixels(x).detach()}, "no gradient"),
        ({"loss": lambda x: sum_pixels(x * 0).sqrt()}, "NaN or infinite gradient"),
        ({"name": "orthogonal-pgd"}, "needs detector="),
    ],
)
def test_attack_rejects_invalid_arguments(overrides, message):
    with pytest.raises(libre.InputError, match=message):
        attack(
            **{
                "name": "pgd",
                "loss": sum_pixels,
                "images": tiny.create_images(2),
                "eps": 0.1,
                **overrides,
            }
        )


def test_seed_determines_random_start():
    first, same, other = (
        run_attack("pgd", sum_pixels, tiny.create_images(1), eps=0.2, seed=s) for s in (1, 1, 2)
    )
    assert torch.equal(first, same)
    assert not torch.equal(first, other)


def test_eot_recovers_gradient_of_stochastic_loss():
    x = torch.full((1, 3, 16, 16), 0.5)

    def compute_sign_agreement(eot):
        adversarial = attack(
            "fgsm", lambda x: sum_pixels(x * (1 + 4 * torch.randn_like(x))), x, eps=0.1, eot=eot
        )
        return (adversarial > x).float().mean()

    assert compute_sign_agreement(1) < 0.7
    assert compute_sign_agreement(200) > 0.99


def test_spsa_estimates_the_gradient_without_a_backward_pass():
    x, slope = torch.full((2, 1, 2, 2), 0.5).double(), torch.randn(2, 1, 2, 2)
    estimate = gradients.estimate_spsa_gradient(
        lambda x: sum_pixels(x * slope).detach(), x, create_generator(0), q=4000
    )
    torch.testing.assert_close(estimate, slope.double(), rtol=0, atol=0.15)


def test_orthogonal_pgd_raises_loss_and_lowers_score():
    x = torch.full((1, 1, 1, 2), 0.5)
    adversarial = attack(
        "orthogonal-pgd",
        lambda x: sum_pixels(x) - 1.05,
        x,
        eps=0.2,
        steps=100,
        detector=lambda x: x[:, 0, 0, 0],
    )
    assert sum_pixels(adversarial) > 1.05
    assert adversarial[0, 0, 0, 0] < 0.4


def test_targeted_and_margin_losses():
    model, x, labels = tiny.build_model(), tiny.create_images(4), torch.arange(4)
    logits = model(x)
    margins = torch.stack(
        [torch.cat([z[:y], z[y + 1 :]]).max() - z[y] for y, z in enumerate(logits)]
    )

    def compute_loss(**options):
        return classifier_loss(model, labels, pixel_scale=libre.PixelScale(), **options)(x)

    torch.testing.assert_close(
        compute_loss().exp().log1p(), cross_entropy(logits, labels, reduction="none")
    )
    torch.testing.assert_close(compute_loss(margin=0), -(-margins).relu())  # Eq. 18
    torch.testing.assert_close(compute_loss(margin=50, targeted=True), -margins)
    with pytest.raises(libre.InputError, match="pixel scale is not stated"):
        classifier_loss(model, labels)


def test_full_candidates_are_attacked_through_equation_4():
    model, x = tiny.create_converted_model(jitter=1.0), tiny.create_images(4)
    p = libre.predict(model, x, candidates=True).probabilities.diagonal()
    torch.testing.assert_close(classifier_loss(model, torch.arange(4))(x), ((1 - p) / p).log())


def test_dropout_is_attacked_through_fresh_draws_and_scored_with_fixed_ones():
    model, x = tiny.create_converted_model(posterior="dropout"), tiny.create_images(4)
    loss, before = classifier_loss(model, torch.arange(4)), libre.predict(model, x).score
    assert not torch.equal(loss(x), loss(x))
    assert torch.equal(libre.predict(model, x).score, before)


def test_spsa_gives_the_same_estimate_when_its_queries_are_stacked():
    model, x, labels = tiny.build_model(), tiny.create_images(3), torch.arange(3)
    loss = libre.attacks.classifier_loss(model, labels, pixel_scale=libre.PixelScale())
    stacked, single = (
        gradients.estimate_spsa_gradient(variant, x, create_generator(0), q=8, sigma=0.05)
        for variant in (loss, loss.function)
    )
    torch.testing.assert_close(stacked, single, rtol=1e-2, atol=1e-5)
