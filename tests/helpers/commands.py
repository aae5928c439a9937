"""Run the command line and the examples in this process."""

import runpy
import sys
from pathlib import Path
from unittest.mock import patch

import pytest
import timm
import tiny
from torchvision.transforms.functional import to_pil_image

import libre_plug as libre
from libre_plug.cli.main import main
from libre_plug.conversion.state import require_pixel_scale

EXAMPLES_DIRECTORY = Path(__file__).parents[2] / "examples"


def patch_argv(*arguments):
    return patch.object(sys, "argv", list(map(str, arguments)))


def invoke_cli(*arguments):
    """Run `libre-plug` with `arguments` and return its exit status."""
    with patch_argv("libre-plug", *arguments), pytest.raises(SystemExit) as exit_info:
        main()
    return exit_info.value.code


def write_images(directory, images):
    directory.mkdir()
    for i, image in enumerate((images * 255).round().byte()):
        to_pil_image(image).save(directory / f"{i:02}.png")
    return directory


def save_detector(path, model=None, side=32, **options):
    """Fit and save a detector for inputs of `side`. By default it is a tiny timm ResNet."""
    if model is None:
        model = timm.create_model("test_resnet", num_classes=5)
        options = {"preprocessing": libre.Preprocessing(side, side), **options}
    scale = require_pixel_scale(libre.attach(model.eval(), **options))
    x = scale.to_input(tiny.create_images(35, side=side)[:, : getattr(model, "in_chans", 3)])
    with patch("libre_plug.training.shared.learning._MAX_STEP_COUNT", 10):
        libre.refine(model, x[:16])
    libre.calibrate(model, x[16:], allow_outliers=True)
    libre.save(model, path)
    return model


def run_example(name, *arguments):
    with patch_argv(name, *arguments):
        runpy.run_path(str(EXAMPLES_DIRECTORY / f"{name}.py"), run_name="__main__")
