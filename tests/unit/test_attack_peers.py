"""Comparison with foolbox and torchattacks. `benchmarks/attack_peers.py` times them."""

import math

import foolbox
import pytest
import tiny
import torch
from torch.nn.functional import cross_entropy

import libre_plug as libre
from libre_plug.attacks import attack, classifier_loss

EPS, STEP_SIZE = 16 / 255, 1 / 255
L2_SCALE = math.sqrt(3 * tiny.SIDE**2)


@pytest.fixture
def case():
    model, x = tiny.build_model().double(), tiny.create_images(48, seed=3).double()
    return model, x, model(x).argmax(1)


def run_attack(name, model, x, labels, **options):
    return attack(
        name, lambda x: cross_entropy(model(x), labels, reduction="none"), x, eps=EPS, **options
    )


def compute_loss_gain(model, x, labels, adversarial):
    return (cross_entropy(model(adversarial), labels) - cross_entropy(model(x), labels)).item()


def run_foolbox_attack(name, model, x, labels):
    iterative = {"steps": 20, "abs_stepsize": STEP_SIZE * (L2_SCALE if name.endswith("l2") else 1)}
    peer_attack = {
        "fgsm": foolbox.attacks.FGSM(),
        "fgsm-l2": foolbox.attacks.FGM(),
        "bim": foolbox.attacks.LinfBasicIterativeAttack(**iterative),
        "bim-l2": foolbox.attacks.L2BasicIterativeAttack(**iterative),
        "pgd": foolbox.attacks.LinfPGD(**iterative),
        "pgd-l2": foolbox.attacks.L2PGD(**iterative),
    }[name]
    eps = EPS * (L2_SCALE if name.endswith("l2") else 1)
    return peer_attack(foolbox.PyTorchModel(model, (0, 1), "cpu"), x, labels, epsilons=eps)[1]


def create_torchattack(name, model, steps=20):
    torchattacks = pytest.importorskip("torchattacks", reason="`make test` installs it")
    common = {"eps": EPS, "alpha": STEP_SIZE, "steps": steps, "decay": 1.0}
    return {
        "mim": lambda: torchattacks.MIFGSM(model, **common),
        "tim": lambda: torchattacks.TIFGSM(model, len_kernel=7, diversity_prob=0, **common),
        "dim": lambda: torchattacks.DIFGSM(model, **common),
        "spsa": lambda: torchattacks.SPSA(model, EPS, 1e-3, 0.01, steps, nb_sample=64),
    }[name]()


@pytest.mark.parametrize("name", ["fgsm", "bim", "fgsm-l2", "bim-l2"])
def test_same_images_as_foolbox(name, case):
    torch.testing.assert_close(run_attack(name, *case), run_foolbox_attack(name, *case))


@pytest.mark.parametrize("name", ["pgd", "pgd-l2"])
def test_as_strong_as_foolbox(name, case):
    assert (
        compute_loss_gain(*case, run_attack(name, *case))
        >= 0.97 * compute_loss_gain(*case, run_foolbox_attack(name, *case))
        > 0
    )


@pytest.mark.parametrize("name", ["mim", "tim"])
def test_same_images_as_torchattacks(name, case):
    model, x, labels = case[0].float(), case[1].float(), case[2]
    mismatches = (
        run_attack(name, model, x, labels) - create_torchattack(name, model)(x, labels)
    ).abs() > 1e-6
    assert mismatches.float().mean() < 1e-3  # A gradient within rounding of zero may change sign.


def test_dim_is_as_strong_as_torchattacks(case):
    peer_gain = sum(
        compute_loss_gain(*case, create_torchattack("dim", case[0])(*case[1:])) for _ in range(6)
    )
    assert (
        sum(compute_loss_gain(*case, run_attack("dim", *case, seed=i)) for i in range(6))
        >= 0.95 * peer_gain
        > 0
    )


def test_spsa_is_as_strong_as_torchattacks(case):
    model, x, labels = subset = case[0].float(), case[1][:8].float(), case[2][:8]
    loss = classifier_loss(model, labels, margin=math.inf, pixel_scale=libre.PixelScale())
    peer_images = create_torchattack("spsa", model, steps=8)(x, labels)
    assert (
        compute_loss_gain(*subset, attack("spsa", loss, x, eps=EPS, steps=8))
        >= 0.9 * compute_loss_gain(*subset, peer_images)
        > 0
    )


def test_classifier_loss_gives_same_images_as_cross_entropy(case):
    model, x, labels = case
    loss = classifier_loss(model, labels, pixel_scale=libre.PixelScale())
    mismatches = (attack("mim", loss, x, eps=EPS) - run_attack("mim", *case)).abs() > 1e-6
    assert mismatches.float().mean() < 1e-3
