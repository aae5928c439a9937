import os
import shutil
import tempfile
from pathlib import Path

import matplotlib
import pytest
import torch
from hypothesis import settings
from shared_data import extract_dataset, get_shared_path

settings.register_profile("quick", max_examples=25, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")

# Keep the YOLO hosts offline and isolated from the user's settings. They download Arial.ttf if the
# configuration directory lacks it.
_CONFIG_DIRECTORY = tempfile.TemporaryDirectory()
_FONT_DIRECTORY = Path(_CONFIG_DIRECTORY.name, "Ultralytics")
_FONT_DIRECTORY.mkdir()
shutil.copy(
    Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf"), _FONT_DIRECTORY / "Arial.ttf"
)
os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", YOLO_VERBOSE="false")
os.environ.update(YOLO_CONFIG_DIR=_CONFIG_DIRECTORY.name, YOLOV5_CONFIG_DIR=str(_FONT_DIRECTORY))


@pytest.fixture(autouse=True)
def _set_seed():
    torch.manual_seed(0)


@pytest.fixture(params=[None, 4], ids=["full", "shared"])
def rank(request):
    return request.param


@pytest.fixture(params=["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
def device(request, monkeypatch):
    """The CPU, and CUDA if present. TF32 is disabled so that float32 tolerances hold on both."""
    if request.param == "cpu":
        return torch.device("cpu")
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", False)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    return torch.device("cuda", torch.cuda.current_device())


@pytest.fixture(scope="session")
def imagenet(tmp_path_factory):
    """Real photographs: train/ and val/, with one image in each of 1,000 class directories."""
    return extract_dataset("imagenet", tmp_path_factory)


@pytest.fixture(scope="session")
def coco(tmp_path_factory):
    """A data YAML of real, labelled photographs: 36 for training and 40 for validation."""
    directory = extract_dataset("coco", tmp_path_factory)
    for split, image_count in {"train": 36, "val": 40}.items():
        for path in sorted((directory / "images" / split).iterdir())[image_count:]:
            path.unlink()
    return directory / "coco.yaml"


@pytest.fixture(scope="session")
def yolov8n():
    return get_shared_path("weights/yolov8n.pt")


@pytest.fixture(scope="session")
def classic():
    """The weights of YOLOv5n, and the checkout that YOLOV5_REPO names."""
    if "YOLOV5_REPO" not in os.environ:
        pytest.skip("set YOLOV5_REPO to a checkout of ultralytics/yolov5")
    return get_shared_path("weights/yolov5n.pt"), Path(os.environ["YOLOV5_REPO"])


@pytest.fixture
def run_cli(capsys):
    """A function that runs `libre-plug` and returns its exit status, stdout and stderr."""
    from commands import invoke_cli  # Imported on use: only the CLI tests need its dependencies.

    return lambda *arguments: (invoke_cli(*arguments), *capsys.readouterr())
