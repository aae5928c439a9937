import pytest
import torch
from PIL import Image
from ultralytics.data.utils import check_det_dataset
from ultralytics.utils import SETTINGS

import libre_plug as libre
from libre_plug.adapters.yolo.data import list_split_files, read_objects


@pytest.fixture
def image(tmp_path):
    for directory in "images", "labels":
        (tmp_path / "süß" / directory).mkdir(parents=True)
    Image.new("RGB", (200, 100)).save(path := tmp_path / "süß/images/a.b.JPG")
    return path


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text",
    [
        "val: süß/images",
        "path: süß\r\nval: [images, images]\r\ntest:\r\n",
        "val: ..\\süß\\images",
        "val: süß/list.txt\ndownload: raise SystemExit",
    ],
)
def test_list_split_files_resolves_each_entry_form(image, tmp_path, text, encoding):
    (tmp_path / "süß/list.txt").write_bytes("\ufeff.\\images\\a.b.JPG\r\n\r\n".encode())
    (tmp_path / "d.yaml").write_bytes(text.encode(encoding))
    assert list_split_files(tmp_path / "d.yaml", "test", "val") == [image]


@pytest.mark.parametrize(
    ("text", "cause"),
    [("", "no 'val:' entry"), ("val: [", "cannot be read"), ("val: missing", "not at .*missing")],
)
def test_invalid_yaml_error_names_cause(tmp_path, text, cause):
    (tmp_path / "d.yaml").write_text(text)
    with pytest.raises(libre.InputError, match=cause):
        list_split_files(tmp_path / "d.yaml", "val")


@pytest.mark.parametrize(
    ("root", "expected"),
    [(None, "config"), (".", "cwd"), ("pets", "cwd/pets"), ("zoo", "datasets/zoo")],
)
def test_root_matches_ultralytics_and_is_printed(root, expected, tmp_path, monkeypatch, capsys):
    for name in "config", "cwd", "cwd/pets", "config/pets", "config/zoo", "datasets/zoo":
        (tmp_path / name / "images").mkdir(parents=True)
        Image.new("RGB", (8, 8)).save(tmp_path / name / "images/a.png")
    path = tmp_path / "config/d.yaml"
    path.write_text(f"path: {root or ''}\ntrain: images\nvalidation: images\nnames: [cat]")
    monkeypatch.chdir(tmp_path / "cwd")
    monkeypatch.setitem(SETTINGS, "datasets_dir", str(tmp_path / "datasets"))
    (file,) = list_split_files(path, "val")
    stdout, stderr = capsys.readouterr()
    assert (stdout, stderr.endswith(f" from {tmp_path / expected}\n")) == ("", True)
    assert file == tmp_path / expected / "images/a.png"
    assert str(file.parent) == check_det_dataset(path, autodownload=False)["val"]


def test_splits_never_come_from_different_roots(image, tmp_path, monkeypatch):
    (tmp_path / "cwd/train").mkdir(parents=True)
    (tmp_path / "d.yaml").write_text("path: .\ntrain: train\nval: süß/images", "utf-8")
    monkeypatch.chdir(tmp_path / "cwd")
    with pytest.raises(libre.InputError, match=r"not at .*cwd"):
        list_split_files(tmp_path / "d.yaml", "val")


def test_read_objects_applies_letterbox(image, tmp_path):
    assert read_objects(image, 100).shape == (0, 5)
    text = "\ufeff3 0.5 0.5 0.2 0.4\r\n\r\n1 0 0 1 0.2 0.5 1\r\n"
    (tmp_path / "süß/labels/a.b.txt").write_bytes(text.encode())
    expected = torch.tensor([[40.0, 40, 60, 60, 3], [0, 25, 100, 75, 1]])
    torch.testing.assert_close(read_objects(image, 100), expected)


@pytest.mark.parametrize(
    "line", ["0 50 50 20 20", "cat .5 .5 .1 .1", "0 .5 .5", "0 0,5 0,5 0,1 0,1"]
)
def test_invalid_label_error_names_line(image, tmp_path, line):
    (tmp_path / "süß/labels/a.b.txt").write_text(f"0 .5 .5 .1 .1\n{line}")
    with pytest.raises(libre.InputError, match=r"a\.b\.txt, line 2"):
        read_objects(image, 100)
