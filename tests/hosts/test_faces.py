import copy
import math

import pytest
import tiny
import torch
from tiny_faces import Backbone, build_backbone, create_faces
from torch.nn.functional import cross_entropy, normalize

import libre_plug as libre
from libre_plug.adapters import iresnet
from libre_plug.attacks import attack, embedding_loss
from libre_plug.conversion.state import get_converted_model
from libre_plug.data.pixels import to_uint8
from libre_plug.training.weights.identity_head import IdentityHead

PIXELS, IDENTITIES = create_faces(10, 2)
X = PIXELS * 2 - 1
EVEN_INDICES = torch.arange(0, 20, 2)
PAIR_INDICES = torch.cat(
    [torch.stack([EVEN_INDICES, (EVEN_INDICES + step) % 20], 1) for step in (1, 3)]
)
PAIRS = libre.Pairs(to_uint8(PIXELS), IDENTITIES, PAIR_INDICES)


@pytest.fixture(scope="module")
def plain_model():
    torch.manual_seed(0)
    return build_backbone()


@pytest.fixture(scope="module")
def model(plain_model):
    model = libre.refine(
        iresnet.attach(copy.deepcopy(plain_model)), create_faces(8, 2, 1)[0] * 2 - 1
    )
    libre.calibrate(model, create_faces(20, 1, 2)[0] * 2 - 1)
    return model


def test_default_recipe_keeps_embeddings_and_flags_attacks(plain_model, model):
    assert model(X).equal(plain_model(X))
    assert list(libre.uncertainty(model, per_tap=True)) == [f"layer{i}.1" for i in range(1, 5)]
    attacked = attack(
        "fgsm", embedding_loss(model, plain_model(X[1::2])), PIXELS[::2], eps=16 / 255
    )
    assert libre.predict(model, attacked * 2 - 1).flagged.all()


def test_evaluate_matches_direct_computation(plain_model, model):
    report = libre.evaluate(
        model, PAIRS, attacks=["bim", "impersonation-bim"], budgets=[0.1], attacked=6, harmless=0,
        cache=False,
    )  # fmt: skip
    cosines = torch.cosine_similarity(*plain_model(X)[PAIR_INDICES.T])
    expected = libre.metrics.verification_accuracy(cosines, PAIRS.same, torch.arange(20) % 10)
    assert report.accuracy["before"] == report.accuracy["after"] == {"verification": expected}
    assert [r.name for r in report.attacks] == ["dodging-bim", "impersonation-bim"]
    assert all(r.success > 0.6 for r in report.attacks)
    assert sorted(report.clean_scores) == pytest.approx(
        sorted(libre.predict(model, X).score.tolist()), abs=1e-3
    )
    assert "verification" in report.to_html()


def test_zero_budget_attacks_fail_and_transfer_attack_is_detected(model):
    threats = [libre.Threat("fgsm", 0, targeted=True), libre.Threat("fgsm", 0)]
    threats.append(libre.Threat("fgsm", 0.1, transfer=True))
    options = {"attacked": 4, "harmless": 0, "cache": False, "baselines": []}
    report = libre.evaluate(model, PAIRS, attacks=threats, surrogate=build_backbone(), **options)
    assert [r.success for r in report.attacks[:2]] == [0, 0]
    assert report.attacks[2].detectors["score"].auroc > 0.9


def test_evaluate_requires_pairs(model):
    with pytest.raises(libre.InputError, match="on pairs"):
        libre.evaluate(model, X)


@pytest.mark.parametrize(
    ("loss", "apply_margin"),
    [
        ("cosface", lambda cosine: cosine - 0.35),
        ("arcface", lambda c: c * math.cos(0.5) - (1 - c**2).sqrt() * math.sin(0.5)),
        ("softmax", lambda cosine: cosine),
    ],
)
def test_identity_head_starts_at_class_means(loss, apply_margin):
    embeddings, identities = 5 * normalize(torch.randn(12, 6)), torch.tensor([7, 1000, 3] * 4)
    head = IdentityHead(loss, zip(embeddings.split(5), identities.split(5), strict=True))
    centres = normalize(embeddings.view(4, 3, 6).mean(0))
    cosines, rows = normalize(embeddings) @ centres.T, torch.arange(12) % 3
    logits = torch.where(rows[:, None] == torch.arange(3), apply_margin(cosines), cosines)
    torch.testing.assert_close(head(embeddings, identities), cross_entropy(64 * logits, rows))


@pytest.mark.parametrize("loss", ["softmax", "cosface", "arcface", None])
def test_paper_recipe_refines_and_returns_mean_embedding(plain_model, loss):
    model = iresnet.attach(copy.deepcopy(plain_model), recipe="paper", C=3)
    libre.refine(model, [(X, IDENTITIES) if loss else X], steps=3, loss=loss)
    result = libre.predict(model, X, candidates=True)
    assert list(libre.uncertainty(model, per_tap=True)) == ["layer4.1"]
    assert not model.conv1.weight.equal(plain_model.conv1.weight)
    torch.testing.assert_close(result.output, result.candidates.mean(0), atol=1e-4, rtol=1e-4)
    assert torch.cosine_similarity(result.output, plain_model(X)).mean() > 0.7


def test_refine_uses_every_batch_of_unlabelled_generator(plain_model):
    models = [iresnet.attach(copy.deepcopy(plain_model), recipe="paper", C=2) for _ in range(2)]
    for model, data in zip(models, ([X], iter([X])), strict=True):
        libre.refine(model, data, steps=1)
    assert models[0].conv1.weight.equal(models[1].conv1.weight)


def test_refine_rejects_inapplicable_loss(plain_model):
    paper = iresnet.attach(copy.deepcopy(plain_model), recipe="paper", C=2)
    for model, data, loss, message in [
        (paper, [X], "arcface", "needs labels"),
        (paper, iter([(X, IDENTITIES)]), None, "exhaust a generator"),
        (paper, [(X, IDENTITIES)], "sphereface", "softmax, cosface, arcface"),
        (paper, [(X, 0 * IDENTITIES)], None, "two people"),
        (iresnet.attach(copy.deepcopy(plain_model)), [(X, IDENTITIES)], "arcface", "own solver"),
    ]:
        with pytest.raises(libre.InputError, match=message):
            libre.refine(model, data, steps=1, loss=loss)


def test_attach_loads_plain_or_converted_weights(plain_model, model, tmp_path):
    for name, source in {"plain": plain_model, "converted": model}.items():
        torch.save(source.state_dict(), path := tmp_path / f"{name}.pt")
        loaded = iresnet.attach(Backbone().eval(), weights=path)
        assert loaded(X).equal(plain_model(X))
        assert libre.summary(loaded).refined == (name == "converted")
    other = Backbone()
    before = copy.deepcopy(other.state_dict())
    with pytest.raises(libre.CheckpointError, match="does not fit"):
        iresnet.attach(other, weights=path, recipe="paper")
    torch.testing.assert_close(other.state_dict(), before)


def test_attach_requires_layers_for_other_backbone():
    with pytest.raises(libre.ConversionError, match=r"not an IResNet.*layers="):
        iresnet.attach(tiny.Net(tiny.build_conv()))


@pytest.mark.parametrize("options", [{}, {"recipe": "paper"}, {"posterior": "dropout"}])
def test_generic_attach_matches_iresnet_attach(plain_model, options):
    actual, expected = (
        get_converted_model(attach_model(copy.deepcopy(plain_model), C=2, **options)).config
        for attach_model in (libre.attach, iresnet.attach)
    )
    assert actual == expected
    assert (actual.task, actual.pixel_scale) == ("embedding", iresnet.SCALE)


def test_full_candidates_take_last_block_alone(plain_model):
    model = iresnet.attach(copy.deepcopy(plain_model), C=2, rank=None)
    assert list(get_converted_model(model).state.posteriors) == ["layer4.1"]
