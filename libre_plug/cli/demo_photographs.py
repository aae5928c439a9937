"""The photographs of `libre-plug demo`. They are installed files, so nothing is downloaded.

scikit-learn ships two and matplotlib one. The others are package data, credited in
photographs/CREDITS.md.
"""

from importlib import resources
from pathlib import Path

from matplotlib import get_data_path
from PIL import Image
from sklearn.datasets import load_sample_image

# The splits share no photograph, because crops of one photograph are strongly correlated.
REFINEMENT_PHOTOGRAPHS = ("astronaut", "china", "grass", "brick", "clock")
CALIBRATION_PHOTOGRAPHS = ("flower", "camera", "gravel", "hubble_deep_field", "retina")
TEST_PHOTOGRAPHS = ("chelsea", "coffee", "rocket", "grace_hopper")

_ALL_PHOTOGRAPHS = (*REFINEMENT_PHOTOGRAPHS, *CALIBRATION_PHOTOGRAPHS, *TEST_PHOTOGRAPHS)
_SCIKIT_LEARN_PHOTOGRAPHS = ("china", "flower")
_MATPLOTLIB_PHOTOGRAPHS = ("grace_hopper",)


def load_photograph(name: str) -> Image.Image:
    """Return the named photograph in RGB mode. Its shorter side has at least 300 pixels."""
    if name not in _ALL_PHOTOGRAPHS:
        raise ValueError(f"name must be one of {sorted(_ALL_PHOTOGRAPHS)}, got {name!r}.")
    filename = f"{name}.jpg"
    if name in _SCIKIT_LEARN_PHOTOGRAPHS:
        return Image.fromarray(load_sample_image(filename))
    directory = (
        Path(get_data_path(), "sample_data")
        if name in _MATPLOTLIB_PHOTOGRAPHS
        else resources.files() / "photographs"
    )
    with (directory / filename).open("rb") as file, Image.open(file) as image:
        return image.convert("RGB")
