"""Access to the data sets and weights in the `shared` directory beside the repository."""

import tarfile
from pathlib import Path

import pytest

SHARED_DIRECTORY = Path(__file__).parents[3] / "shared"


def get_shared_path(name):
    """Return `SHARED_DIRECTORY / name`, or skip the test if it does not exist."""
    path = SHARED_DIRECTORY / name
    if not path.exists():
        pytest.skip(f"{path} does not exist")
    return path


def extract_dataset(name, tmp_path_factory):
    """Extract `data/{name}.tar.gz` into a temporary directory and return the data set's root."""
    with tarfile.open(get_shared_path(f"data/{name}.tar.gz")) as archive:
        archive.extractall(directory := tmp_path_factory.mktemp("data"), filter="data")
    return directory / name
