import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms

import libre_plug as libre
from libre_plug.cli.demo_photographs import load_photograph
from libre_plug.data import decoding
from libre_plug.data.images import find_images, read_image

PREPROCESSING = libre.Preprocessing(56, 64)
PHOTO = load_photograph("chelsea")


@pytest.mark.parametrize("size", [(451, 300), (121, 203), (20, 9)])
@pytest.mark.parametrize("method", ["bilinear", "bicubic"])
def test_read_image_matches_torchvision(tmp_path, size, method):
    (image := PHOTO.resize(size)).save(tmp_path / "a.png")
    resize = transforms.Resize(64, transforms.InterpolationMode(method))
    expected = transforms.Compose([resize, transforms.CenterCrop(56), transforms.ToTensor()])(image)
    actual = read_image(tmp_path / "a.png", libre.Preprocessing(56, 64, method))
    assert torch.equal(actual, expected)


def test_image_of_input_size_is_not_resampled(tmp_path):
    (image := PHOTO.resize((56, 56))).save(tmp_path / "a.png")
    assert torch.equal(read_image(tmp_path / "a.png", PREPROCESSING), transforms.ToTensor()(image))


def test_read_image_handles_formats_modes_and_exif_orientation(tmp_path):
    def save_and_read(image, name, **options):
        image.save(tmp_path / name, **options)
        return read_image(tmp_path / name, PREPROCESSING)

    colour, grey = save_and_read(PHOTO, "a.png"), save_and_read(PHOTO.convert("L"), "grey.png")
    exif = Image.Exif()
    exif[0x0112] = 6
    assert torch.equal(
        save_and_read(PHOTO.rotate(90, expand=True), "rotated.png", exif=exif), colour
    )
    assert torch.equal(save_and_read(PHOTO.convert("RGBA"), "ünï 图.PNG"), colour)
    assert torch.equal(save_and_read(PHOTO, "a.webp", lossless=True), colour)
    assert (save_and_read(PHOTO.convert("CMYK"), "a.jpg", quality=95) - colour).abs().mean() < 0.01
    assert (save_and_read(PHOTO.quantize(), "a.gif") - colour).abs().mean() < 0.01
    grey_16_bit = Image.fromarray(np.asarray(PHOTO.convert("L")).astype("uint16") * 257)
    assert torch.equal(save_and_read(grey_16_bit, "16-bit.png"), grey)


def test_read_image_rejects_oversized_image(tmp_path, monkeypatch):
    monkeypatch.setattr(decoding, "MAX_PIXELS", 1000)
    PHOTO.save(tmp_path / "a.png")
    with pytest.raises(libre.InputError, match="more than 1,000 pixels"):
        read_image(tmp_path / "a.png", PREPROCESSING)


def test_find_images_keeps_hidden_files_and_skips_non_images(tmp_path):
    for name in "b/2.JPG", "a.png", ".DS_Store", "notes.txt", ".git/x.png":
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "b" / "loop").symlink_to(tmp_path)
    PHOTO.save(tmp_path / "c", "PNG")
    expected = [tmp_path / name for name in (".git/x.png", "a.png", "b/2.JPG", "c")]
    assert list(find_images([tmp_path])) == expected
