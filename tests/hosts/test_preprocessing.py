"""Image files reach a classifier as its own library's pipeline would deliver them."""

import json
import pickle
from unittest.mock import patch

import pytest
import timm
import tiny
import torch
import torchvision
from commands import save_detector, write_images
from torchvision import models, transforms

import libre_plug as libre
from libre_plug.adapters import classifier, model_zoo
from libre_plug.cli.demo_photographs import load_photograph
from libre_plug.conversion.host import ReadOptions
from libre_plug.conversion.state import get_converted_model
from libre_plug.data.images import preprocess_image
from libre_plug.inference.checkpoint import read_header

PHOTO = load_photograph("chelsea")
IMAGES = [PHOTO, PHOTO.resize((121, 203)), PHOTO.resize((21, 9))]


def create_timm_transform(model, **options):
    return timm.data.create_transform(**timm.data.resolve_model_data_config(model) | options)


@pytest.fixture
def scan_image(run_cli, tmp_path):
    """A function that scans one image, and returns its row and what the model received."""

    def run(detector, image, *options):
        image.save(path := tmp_path / "image.png")
        with patch("libre_plug.cli.scan.predict", wraps=libre.predict) as predict:
            status, stdout, stderr = run_cli("scan", detector, path, "--format", "json", *options)
        assert status < 2, stderr
        return json.loads(stdout)[0], predict.call_args and predict.call_args.args[1][0]

    return run


@pytest.mark.parametrize("crop_mode", ["center", "squash", "border"])
@pytest.mark.parametrize("size", [(64, 64), (48, 80), (75, 33)])
@pytest.mark.parametrize(("crop_pct", "method"), [(0.9, "bicubic"), (1, "bilinear"), (1.15, "box")])
def test_attach_records_timm_pipeline(crop_mode, size, crop_pct, method):
    overlay = {"crop_mode": crop_mode, "crop_pct": crop_pct, "interpolation": method}
    overlay["input_size"] = 3, *size
    model = timm.create_model("test_resnet", pretrained_cfg_overlay=overlay)
    config = get_converted_model(libre.attach(model)).config
    for image in IMAGES:
        actual = config.pixel_scale.to_input(
            preprocess_image(image, config.preprocessing, "")[None]
        )
        torch.testing.assert_close(actual[0], create_timm_transform(model)(image))


def test_extreme_aspect_ratio_is_within_one_level(monkeypatch):
    expected = preprocess_image(PHOTO, libre.Preprocessing(), "")
    monkeypatch.setattr("libre_plug.data.images._MAX_INTERMEDIATE_PIXELS", 0)
    actual = preprocess_image(PHOTO, libre.Preprocessing(), "")
    torch.testing.assert_close(actual, expected, rtol=0, atol=1.01 / 255)


@pytest.mark.parametrize(
    ("name", "version"),
    [
        ("resnet50", "DEFAULT"),
        ("resnet50.IMAGENET1K_V1", "IMAGENET1K_V1"),
        ("efficientnet_b1.IMAGENET1K_V1", "IMAGENET1K_V1"),
        ("efficientnet_v2_l", "DEFAULT"),
        ("vit_h_14", "DEFAULT"),
        ("vit_h_14.IMAGENET1K_SWAG_LINEAR_V1", "IMAGENET1K_SWAG_LINEAR_V1"),
    ],
)
def test_published_torchvision_weights_bring_their_pipeline(name, version):
    weights = models.get_model_weights(name.partition(".")[0])[version]
    with patch.object(models, "get_model", return_value=tiny.build_model()) as get_model:
        options = model_zoo.read_classifier(f"torchvision/{name}", ReadOptions()).options
    assert get_model.call_args.kwargs["weights"] is weights
    for image in IMAGES:
        pixels = preprocess_image(image, options["preprocessing"], "")
        actual = options["pixel_scale"].to_input(pixels[None])[0]
        torch.testing.assert_close(actual, weights.transforms()(image))


def test_torchvision_vit_is_built_at_the_size_of_its_weights(tmp_path, monkeypatch, scan_image):
    def build_vit(name, weights=None, image_size=224, num_classes=3):
        return models.VisionTransformer(image_size, 14, 3, 1, 8, 8, num_classes=num_classes)

    monkeypatch.setattr(models, "get_model", build_vit)
    torch.save(build_vit("", image_size=518).state_dict(), tmp_path / "w.pt")
    options = model_zoo.read_classifier("vit_h_14", ReadOptions(tmp_path / "w.pt")).options
    assert options["preprocessing"] == libre.Preprocessing(518, 518, "bicubic")
    options["preprocessing"] = libre.Preprocessing(28, 28)
    save_detector(
        tmp_path / "d",
        build_vit("", image_size=28),
        28,
        **options,
        example=torch.rand(1, 3, 28, 28),
    )
    assert scan_image(tmp_path / "d", PHOTO)[1].shape == (3, 28, 28)


@pytest.mark.parametrize(
    ("name", "options"),
    [("test_resnet", {}), ("test_vit", {"img_size": 32}), ("test_vit", {"dynamic_img_size": True})],
)
def test_timm_model_calibrated_at_another_size(tmp_path, scan_image, name, options):
    model = save_detector(tmp_path / "d", timm.create_model(name, num_classes=5, **options))
    row, actual = scan_image(tmp_path / "d", PHOTO)
    expected = create_timm_transform(model, input_size=(3, 32, 32))(PHOTO)
    torch.testing.assert_close(actual, expected)
    assert row["score"] == pytest.approx(
        libre.predict(model, expected[None]).score.item(), abs=1e-3
    )


def test_unknown_resizing_is_asked_for(tmp_path, scan_image, run_cli):
    save_detector(path := tmp_path / "d", torchvision.models.shufflenet_v2_x0_5(num_classes=3))
    assert "--resize and --interpolation" in scan_image(path, PHOTO)[0]["error"]
    assert scan_image(path, PHOTO.resize((32, 32)))[0]["error"] is None
    clean = write_images(tmp_path / "clean", tiny.create_images(19, 3, side=40))
    status, _, stderr = run_cli("calibrate", path, clean)
    assert (status, "--resize and --interpolation" in stderr) == (2, True)
    assert "Pass both" in run_cli("calibrate", path, clean, "--resize", 35)[2]
    options = "--resize", 35, "--interpolation", "bicubic", "--allow-outliers"
    assert run_cli("calibrate", path, clean, *options)[0] == 0
    reference = models.EfficientNet_B0_Weights.DEFAULT.transforms(crop_size=32, resize_size=35)
    torch.testing.assert_close(scan_image(path, PHOTO)[1], reference(PHOTO))


def test_weights_file_gets_only_what_published_versions_agree_on(tmp_path):
    torch.save(models.mobilenet_v2(num_classes=3).state_dict(), path := tmp_path / "w.pt")
    for name, resize in ("mobilenet_v2", None), ("mobilenet_v2.IMAGENET1K_V2", 232):
        options = model_zoo.read_classifier(name, ReadOptions(path)).options
        assert options["preprocessing"] == libre.Preprocessing(224, resize)


def test_grey_timm_model_works_in_attach_and_commands(tmp_path, run_cli, scan_image):
    model = timm.create_model("test_resnet", in_chans=1, num_classes=5)
    torch.save(model.state_dict(), tmp_path / "w.pt")
    save_detector(tmp_path / "python", model)
    images = write_images(tmp_path / "images", tiny.create_images(35, side=40))
    options = "--weights", tmp_path / "w.pt", "--input-size", 32, "--allow-outliers"
    assert run_cli("refine", "test_resnet", images, *options, "-o", tmp_path / "cli")[0] == 0
    for path in tmp_path / "python", tmp_path / "cli":
        scale = read_header(path).config.pixel_scale
        assert scale == classifier.SYMMETRIC_SCALE
        transform = create_timm_transform(model, input_size=(1, 32, 32), mean=(0.5,), std=(0.5,))
        torch.testing.assert_close(scan_image(path, PHOTO)[1], transform(PHOTO.convert("L")))


@pytest.mark.parametrize(
    "fields",
    [
        {"size": 0},
        {"size": True},
        {"resize": 10**9},
        {"width": 1.5},
        {"interpolation": "cubic"},
        {"crop_mode": None},
        {"channels": 2},
        {"fill": [0, 0]},
        {"fill": [256]},
    ],
)
def test_preprocessing_rejects_invalid_field(fields):
    with pytest.raises(libre.InputError, match=f"{next(iter(fields))} must be"):
        libre.Preprocessing(**fields)


def test_pickle_without_newer_fields_gets_their_defaults():
    old = object.__new__(libre.Preprocessing)
    vars(old).update(size=384, resize=256, interpolation="bilinear", letterbox=None)
    expected = transforms.Compose([transforms.Resize(384), transforms.CenterCrop(384)])(PHOTO)
    actual = preprocess_image(PHOTO, pickle.loads(pickle.dumps(old)), "")
    assert torch.equal(actual, transforms.ToTensor()(expected))
