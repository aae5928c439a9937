"""Reading and writing the `.pt` files of ultralytics."""

import json
import os
import pathlib
import pickletools
import subprocess
import sys
import zipfile

import pytest
import tiny
import tiny_yolo
import torch
from format3_cases import CASES
from packaging.requirements import InvalidRequirement, Requirement
from tiny_yolo import SIDE
from ultralytics import YOLO

import libre_plug as libre
from libre_plug.adapters.yolo.hooks import PICKLE_MODULE
from libre_plug.adapters.yolo.host import YoloHost
from libre_plug.conversion.host import ReadOptions

# Opens each file where the given modules are absent, and prints the errors.
_OPEN_WITHOUT_PACKAGE = """
import json, sys
from ultralytics import YOLO

class ImportBlocker:
    def find_spec(self, name, path=None, target=None):
        if name in blocked_names:
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)

sys.meta_path.insert(0, ImportBlocker())
messages = []
for path, blocked_names in json.loads(sys.argv[1]):
    try:
        YOLO(path)
    except ImportError as error:
        messages.append(str(error))
print(json.dumps(messages))
"""


@pytest.fixture(scope="module", autouse=True)
def _shorten_refinement():
    with tiny_yolo.shorten_refinement():
        yield


@pytest.fixture(scope="module")
def config_name(tmp_path_factory):
    return tiny_yolo.write_small_config(tmp_path_factory.mktemp("config"))


def find_first_own_module(path):
    with zipfile.ZipFile(path) as archive:
        data = archive.read(next(x for x in archive.namelist() if x.endswith("data.pkl")))
    names = (name for opcode, name, _ in pickletools.genops(data) if opcode.name == "GLOBAL")
    return next(name for name in names if "libre_plug" in name).split()[0]


def test_missing_module_is_no_distribution_name(config_name, tmp_path):
    old_paths = [CASES[f"ultralytics_{x}"].get_path("pickle") for x in ("default", "paper")]
    models = [YOLO(path) for path in old_paths]
    for options in {}, {"recipe": "paper", "C": 2}, {"posterior": "dropout", "layers": "model.0"}:
        models.append(libre.attach(tiny_yolo.build_yolo(config_name), **options))
    paths = [str(tmp_path / f"{index}.pt") for index in range(len(models))]
    for model, path in zip(models, paths, strict=True):
        model.save(path)
        assert find_first_own_module(path) == PICKLE_MODULE
    with pytest.raises(InvalidRequirement):
        Requirement(PICKLE_MODULE)
    cases = [(paths[0], ["libre_plug"]), *((path, ["libre_plug", PICKLE_MODULE]) for path in paths)]
    command = [sys.executable, "-c", _OPEN_WITHOUT_PACKAGE, json.dumps(cases)]
    first, *others = json.loads(subprocess.check_output(command, cwd=tmp_path).splitlines()[-1])
    assert "Install it from its source checkout" in first
    assert others == ["No module named '+install_libre_plug_from_source'"] * len(paths)


@pytest.mark.parametrize("module", ["pathlib", "pathlib._local"])
def test_file_with_path_of_other_system_is_read(module, config_name, tmp_path):
    yolo = tiny_yolo.build_yolo(config_name)
    other_name = "PosixPath" if os.name == "nt" else "WindowsPath"
    torch.save({"model": yolo.model, "project": pathlib.Path("runs")}, tmp_path / "local.pt")
    local_name = f"pathlib\n{type(pathlib.Path()).__name__}".encode()
    # The host's own downloader would drop the quote, and look for yolov5nu.pt.
    (path := tmp_path / "it's/yolov5n.pt").parent.mkdir()
    with zipfile.ZipFile(tmp_path / "local.pt") as source, zipfile.ZipFile(path, "w") as target:
        for name in source.namelist():
            data = source.read(name)
            assert local_name in data or not name.endswith("data.pkl")
            target.writestr(name, data.replace(local_name, f"{module}\n{other_name}".encode()))
    checkpoint = YoloHost().read_checkpoint(str(path), ReadOptions())
    assert checkpoint.record["project"] == pathlib.Path("runs")
    assert tiny.is_same_state(checkpoint.model.state_dict(), yolo.model.state_dict())


@pytest.mark.parametrize("has_mps", [False, True])
def test_channels_last_is_avoided_where_mps_may_run(has_mps, config_name, tmp_path, monkeypatch):
    tiny_yolo.build_yolo(config_name).save(tmp_path / "plain.pt")
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: has_mps)
    model = YoloHost().read_checkpoint(str(tmp_path / "plain.pt"), ReadOptions()).model
    for network in model, YoloHost().create_inference_model(model):
        assert network.model[1].conv.weight.is_contiguous() == has_mps


def test_save_and_load_keep_class_names(config_name, tmp_path):
    yolo = libre.attach(tiny_yolo.build_yolo(config_name))
    yolo.model.names = {0: "cat", 1: "süß"}
    libre.save(yolo, tmp_path / "d.safetensors")
    loaded = libre.load(YOLO(f"{config_name}.yaml"), tmp_path / "d.safetensors")
    assert loaded.names == loaded.predict(tiny.create_images(1, side=SIDE))[0].names == yolo.names


@pytest.mark.parametrize("channels", [3, 1])
def test_commands_match_host_at_its_default_size(channels, config_name, tmp_path, run_cli):
    config = pathlib.Path(f"{config_name}.yaml").read_text() + f"channels: {channels}\n"
    (tmp_path / "model.yaml").write_text(config)
    tiny_yolo.build_yolo(tmp_path / "model").save(tmp_path / "plain.pt")
    data, path = tiny_yolo.write_dataset(tmp_path, 36, 4, "jpg"), tmp_path / "detector.pt"
    status, _, stderr = run_cli("refine", tmp_path / "plain.pt", data, "--imgsz", 90, "-o", path)
    assert status == 0, stderr
    yolo, rows = YOLO(path), json.loads(run_cli("scan", path, data, "--format", "json")[1])
    assert yolo.overrides["imgsz"] == 96
    results = [yolo.predict(row["path"])[0] for row in rows]
    assert [row["score"] for row in rows] == pytest.approx([r.score for r in results], abs=1e-2)
    assert [row["flagged"] for row in rows] == [r.flagged for r in results]
