import io

import numpy as np
import pytest
from PIL import Image

from libre_plug.cli import demo_photographs as photographs
from libre_plug.data.duplicates import ImageSummary, select_distinct_images


def reencode(image, name, **options):
    image.save(buffer := io.BytesIO(), name, **options)
    return Image.open(buffer).convert("RGB")


def select_images(images):
    return select_distinct_images(list(map(ImageSummary.from_image, images)))


def test_reencoded_and_resized_copies_form_one_group():
    images = []
    for name in *photographs.REFINEMENT_PHOTOGRAPHS, *photographs.CALIBRATION_PHOTOGRAPHS:
        image = photographs.load_photograph(name)
        images += [image, image, reencode(image, "JPEG", quality=20), image.resize((224, 224))]
        images += [reencode(image.resize((97, 80), Image.Resampling.NEAREST), "WEBP")]
    selected = select_images(images)
    assert [index // 5 for index in selected] == list(range(10))
    assert [images[::-1][i] for i in select_images(images[::-1])][::-1] == [
        images[i] for i in selected
    ]


@pytest.mark.parametrize("object_side", [0, 24], ids=["noise", "moving-object"])
def test_fixed_camera_frames_stay_distinct(object_side):
    rng, frames = np.random.default_rng(0), []
    scene = np.asarray(photographs.load_photograph("coffee").resize((256, 192)))
    for i in range(60):
        frame = (scene + rng.normal(0, 2, scene.shape)).clip(0, 255).astype("uint8")
        frame[80 : 80 + object_side, 3 * i : 3 * i + object_side] = 255
        frames.append(Image.fromarray(frame))
    assert 50 <= len(select_images(frames + frames)) <= 60


def test_copies_are_found_among_many_images():
    rng = np.random.default_rng(0)
    thumbnails = rng.integers(3, 250, (3000, 256))
    copies = thumbnails + rng.integers(-3, 4, thumbnails.shape)
    rows = [row.tobytes() for row in np.concatenate([thumbnails, copies]).astype("uint8")]
    selected = select_distinct_images([ImageSummary(row, row, (16, 16)) for row in rows])
    assert sorted(index % 3000 for index in selected) == list(range(3000))
