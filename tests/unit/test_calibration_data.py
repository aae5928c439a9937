"""`refine` and `calibrate` use only data for which the false-alarm rate holds."""

import copy

import pytest
import tiny
import torch
from scipy.stats import binom

import libre_plug as libre
from libre_plug.adapters.classifier import IMAGENET
from libre_plug.conversion.state import get_converted_model
from libre_plug.data.hashes import hash_images, pack_hashes, unpack_hashes

REFINEMENT_IMAGES = tiny.create_images(16)
CLEAN_IMAGES = tiny.create_images(40, seed=1)


def add_sign_noise(images):
    return (images + torch.randn_like(images).sign() * 16 / 255).clamp(0, 1)


def restore_from_checkpoint(model, path):
    libre.save(model, path)
    return libre.load(tiny.build_model(), path)


def test_calibration_excludes_refinement_images_and_duplicates(rank, tmp_path):
    model = tiny.create_refined_model(rank=rank)
    expected = libre.calibrate(copy.deepcopy(model), CLEAN_IMAGES).scores
    mixed = torch.cat([REFINEMENT_IMAGES, CLEAN_IMAGES, CLEAN_IMAGES[:9]])
    for loaded in model, tiny.copy_by_pickle(model), restore_from_checkpoint(model, tmp_path / "d"):
        assert libre.calibrate(loaded, mixed).scores == pytest.approx(expected, rel=1e-3, abs=1e-5)
        with pytest.raises(libre.InputError, match="has 5, after excluding 16 that refinement"):
            libre.calibrate(loaded, mixed[:21])


def test_state_dict_and_training_loop_carry_the_refinement_hashes():
    source = tiny.create_converted_model(rank=4).train()
    for batch in REFINEMENT_IMAGES.split(4):
        source(batch)
        libre.penalty(source)
    model = tiny.create_converted_model(rank=4)
    model.load_state_dict(source.state_dict())
    assert libre.summary(model).image_count == 16
    with pytest.raises(libre.InputError, match="excluding 16"):
        libre.calibrate(model, REFINEMENT_IMAGES, 0.1)


def test_false_alarm_rate_holds_when_the_data_is_full_of_duplicates():
    distinct = tiny.create_images(440, seed=3)
    model = libre.refine(tiny.create_converted_model(rank=4), distinct[:40].repeat(3, 1, 1, 1))
    calibration = libre.calibrate(model, torch.cat([distinct[:40]] * 30 + [distinct]), 0.1)
    alarm_count = libre.predict(model, tiny.create_images(200, seed=4)).flagged.sum()
    low, high = binom.interval(0.99, 200, 0.1)
    assert len(calibration.scores) == 400
    assert low <= alarm_count <= high


def test_hashes_are_48_bits_and_unrelated_for_similar_images():
    similar = REFINEMENT_IMAGES[:1].repeat(256, 1, 1, 1)
    similar[:, 0, 0, 0] = torch.arange(256) / 255
    hashes = hash_images(similar, libre.PixelScale(), None)
    assert max(hashes) < 2**48
    distances = [(hashes[0] ^ other).bit_count() for other in hashes[1:]]
    assert sum(distances) / 255 == pytest.approx(24, abs=1)
    assert unpack_hashes(pack_hashes(set(hashes), 300)) == set(hashes)


def test_attacked_calibration_images_are_named_and_an_option_accepts_them():
    model, images = tiny.create_refined_model(rank=4), CLEAN_IMAGES.clone()
    images[[3, 17, 25, 39]] = add_sign_noise(images[[3, 17, 25, 39]])
    with pytest.raises(libre.InputError, match="4 calibration images score far above") as error:
        libre.calibrate(model, images)
    assert all(f"index {i}" in str(error.value) for i in (3, 17, 25, 39))
    assert not libre.summary(model).calibrated
    assert len(libre.calibrate(model, images, allow_outliers=True).scores) == 40


def test_outlier_that_does_not_set_the_threshold_is_accepted():
    images = torch.cat([CLEAN_IMAGES, add_sign_noise(CLEAN_IMAGES[:1])])
    calibration = libre.calibrate(tiny.create_refined_model(rank=4), images)
    assert calibration.threshold == calibration.scores[-2] < calibration.scores[-1]


def test_constant_calibration_images_are_refused(rank):
    constant = torch.linspace(0, 1, 40).view(-1, 1, 1, 1).expand(-1, 3, tiny.SIDE, tiny.SIDE)
    with pytest.raises(libre.InputError, match=r"40 calibration images have a single colour"):
        libre.calibrate(tiny.create_refined_model(rank=rank), constant)


@pytest.mark.parametrize(
    "images", [tiny.create_images(15), tiny.create_images(4).repeat(8, 1, 1, 1)]
)
def test_fit_to_fewer_than_16_different_images_is_refused(images):
    model = tiny.create_converted_model(rank=4)
    with pytest.raises(libre.InputError, match="at least 16 different images"):
        libre.refine(model, images)
    for batch in images.split(4):
        model.train()(batch)
        libre.penalty(model)
    assert not libre.summary(model).refined
    assert "Refined: yes, on 16 images" in str(libre.summary(tiny.create_refined_model(rank=4)))


@pytest.mark.parametrize(
    ("scale", "images"),
    [
        (IMAGENET, CLEAN_IMAGES),
        (IMAGENET, CLEAN_IMAGES * 0.999 + 1e-4),
        (IMAGENET, CLEAN_IMAGES * 2 - 1),
        (libre.PixelScale(0.5, 0.5), CLEAN_IMAGES),
        (libre.PixelScale(0.5, 0.5), IMAGENET.to_input(CLEAN_IMAGES) * 1.3),
    ],
)
def test_images_in_another_normalization_are_refused(scale, images):
    model = tiny.create_converted_model(posterior="dropout", pixel_scale=scale)
    with pytest.raises(libre.InputError, match=r"normali[sz]ed"):
        libre.calibrate(model, images)
    with pytest.raises(libre.InputError, match="not normalized"):
        libre.refine(tiny.create_converted_model(rank=4, pixel_scale=scale), images)


@pytest.mark.parametrize("scale", [IMAGENET, libre.PixelScale(0.5, 0.5)])
@pytest.mark.parametrize(("low", "high"), [(0, 0.2), (0.5, 0.7), (0.6, 1)])
def test_dark_bright_and_low_contrast_images_are_accepted(scale, low, high):
    model = tiny.create_converted_model(posterior="dropout", pixel_scale=scale)
    pixels = low + (high - low) * CLEAN_IMAGES
    for images in pixels, (pixels * 255).round() / 255:
        assert len(libre.calibrate(model, scale.to_input(images)).scores) == 40


def test_each_size_keeps_its_own_calibration(rank, tmp_path):
    model, large = tiny.create_calibrated_model(rank=rank), tiny.create_images(19, 5, side=24)
    expected = libre.predict(model, CLEAN_IMAGES).p_value
    libre.calibrate(model, large)
    for loaded in model, restore_from_checkpoint(model, tmp_path / "detector"):
        assert libre.predict(loaded, CLEAN_IMAGES).p_value.equal(expected)
        assert libre.predict(loaded, large).p_value.min() == pytest.approx(1 / 20, abs=0.051)
    model.stem[0].weight.data *= 2
    libre.calibrate(model, large)
    with pytest.raises(libre.StateError, match=r"\(3, 24, 24\), and these are \(3, 16, 16\)"):
        _ = libre.predict(model, CLEAN_IMAGES).flagged


def test_calibrate_frees_the_training_buffer():
    model = tiny.create_converted_model(rank=4).train()
    optimizer, state = torch.optim.SGD(model.parameters(), 1e-3), get_converted_model(model).state
    for step in range(4):
        tiny.run_training_step(model, optimizer, 10 + step)
    assert len(state.training.strategy.buffer.samples) == 24
    libre.calibrate(model, CLEAN_IMAGES)
    assert state.training.strategy is None


@pytest.mark.parametrize("layout", ["alone", "concatenated", "two passes"])
def test_fit_uses_the_clean_batch_behind_an_adversary(layout):
    model, labels = tiny.create_converted_model(rank=4).train(), torch.arange(4)
    adversary = libre.Adversary(eps=16 / 255, steps=1)
    for clean in REFINEMENT_IMAGES.split(4):
        attacked = adversary(model, clean, labels)
        batches = {
            "alone": [attacked],
            "concatenated": [torch.cat([clean, attacked])],
            "two passes": [clean, attacked],
        }
        for batch in batches[layout]:
            model(batch)
            libre.penalty(model)
    converted = get_converted_model(model)
    expected = set(converted.hash_images(REFINEMENT_IMAGES))
    assert converted.state.training.strategy.buffer.get_image_hashes() == expected


def test_refine_with_an_adversary_still_detects_attacks():
    model, labels = tiny.create_converted_model(rank=4), torch.arange(32) % tiny.CLASSES
    batches = list(zip(tiny.create_images(32).split(4), labels.split(4), strict=True))
    libre.refine(model, batches, adversary=libre.Adversary(16 / 255, steps=2), epochs=1)
    loss = libre.attacks.classifier_loss(model, model(CLEAN_IMAGES).argmax(1))
    attacked = libre.attacks.attack("fgsm", loss, CLEAN_IMAGES, eps=16 / 255)
    scores = [libre.predict(model, images).score for images in (CLEAN_IMAGES, attacked)]
    assert libre.metrics.auroc(*scores) > 0.99
