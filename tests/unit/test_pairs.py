import pytest
import torch
from PIL import Image
from tiny_faces import create_faces, write_faces

import libre_plug as libre


@pytest.fixture
def directory(tmp_path):
    return write_faces(tmp_path, 3, 2)


def read_pairs(directory, transform=str, encoding="utf-8"):
    text = transform((directory / "pairs.txt").read_text(encoding="utf-8"))
    (directory / "changed.txt").write_bytes(text.encode(encoding))
    return libre.Pairs.read(directory / "changed.txt", directory)


def test_each_face_is_read_once(directory):
    pairs = read_pairs(directory)
    assert (pairs.faces / 255).equal(create_faces(3, 2)[0])
    assert pairs.index.tolist() == [[0, 1], [2, 3], [4, 5], [0, 3], [2, 5], [4, 1]]
    assert pairs.same.tolist() == [True] * 3 + [False] * 3


@pytest.mark.parametrize(
    "transform",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace("\t", "  ").rstrip(),
        lambda text: text.replace("\n", "\t\n\n"),
        lambda text: text.removeprefix("1\t"),
        lambda text: text.partition("\n")[2],
        lambda text: text.replace("ë", "e\u0308"),
    ],
    ids=["windows", "spaces", "padded", "short header", "no header", "decomposed"],
)
def test_read_accepts_format_variants(directory, transform):
    torch.testing.assert_close(vars(read_pairs(directory, transform)), vars(read_pairs(directory)))


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda text: text.replace("Zoë_1\t1\t2", "Zoë_1\t1\t7"), r"Line 3 .*_1_0007.jpg.*missing"),
        (lambda text: text.replace("Zoë_1\t1\t2", "Zoë_1,1,2"), "Line 3 .* is not a pair"),
        (lambda text: text.replace("Zoë_1\t1\t2", "Zoë_1\tone\t2"), "Line 3 .* is not a pair"),
        (lambda text: text[: text.rindex("Zoë_2")], "has 5 pairs.*declares 6"),
        (lambda text: "", "has 0 pairs"),
        (lambda text: "Zoë_1 1 2", "both matched and mismatched"),
    ],
)
def test_read_rejects_malformed_file(directory, transform, message):
    with pytest.raises(libre.InputError, match=message):
        read_pairs(directory, transform)


def test_read_rejects_bad_encoding_missing_file_and_unaligned_face(directory):
    with pytest.raises(libre.InputError, match="not UTF-8"):
        read_pairs(directory, encoding="utf-16")
    with pytest.raises(libre.InputError, match="cannot be read"):
        libre.Pairs.read(directory / "absent.txt", directory)
    Image.new("RGB", (250, 250)).save(directory / "Zoë_0" / "Zoë_0_0001.png")
    with pytest.raises(libre.InputError, match=r"250 x 250.*aligned"):
        read_pairs(directory)
