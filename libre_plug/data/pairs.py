"""Face verification pairs, and LFW's file format for them."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Self
from unicodedata import normalize

import torch
from torch import Tensor

from libre_plug.data.images import Preprocessing, find_images, read_image
from libre_plug.data.pixels import to_uint8
from libre_plug.errors import InputError
from libre_plug.utils.files import PathLike

MAX_BYTES = 20_000_000
type FaceId = tuple[str, int]  # A person's name and an image number.


@dataclass(frozen=True)
class Pairs:
    """The data that `evaluate` takes for a face model.

    Attributes:
        faces: Aligned RGB crops as uint8, `[n, 3, H, W]`.
        people: The identity index of each face, `[n]`.
        index: The two face indices of each pair, `[pairs, 2]`.
        folds: The number of equal, contiguous folds of the pairs, or 1 if they have none.
    """

    faces: Tensor
    people: Tensor
    index: Tensor
    folds: int = 1

    def __post_init__(self) -> None:
        if self.faces.dtype != torch.uint8:
            raise InputError(f"faces must be uint8 [n, 3, H, W], got {self.faces.dtype}.")
        if len(self.people) != len(self.faces):
            raise InputError(f"people must have {len(self.faces)} entries, got {len(self.people)}.")
        if self.same.all() or not self.same.any():
            raise InputError(
                "Verification needs both matched and mismatched pairs, "
                f"got {int(self.same.sum())} matched of {len(self.index)}."
            )

    @property
    def same(self) -> Tensor:
        """Whether both faces of each pair have one identity, `[pairs]`."""
        return self.people[self.index[:, 0]] == self.people[self.index[:, 1]]

    @classmethod
    def read(cls, path: PathLike, folder: PathLike, size: int = 112) -> Self:
        """Read a file like LFW's pairs.txt, with its crops at `folder/NAME/NAME_0001.jpg`."""
        fold_count, pairs = _parse_pairs_file(Path(path))
        # macOS stores file names in NFD, and most editors write NFC.
        directories = {normalize("NFC", entry.name): entry for entry in Path(folder).glob("*")}

        @cache
        def find_person_images(name: str) -> dict[str, Path]:
            paths = find_images([directories[name]] if name in directories else [])
            return {normalize("NFC", file.stem): file for file in paths}

        face_indices: dict[FaceId, int] = {}
        files: list[Path] = []
        for line_number, pair in pairs.items():
            for name, number in (face for face in pair if face not in face_indices):
                if (file := find_person_images(name).get(stem := f"{name}_{number:04}")) is None:
                    raise InputError(
                        f"Line {line_number} of {path} needs {Path(folder, name, stem)}.jpg, which "
                        "is missing. Add it, or pass the directory with a subdirectory per person."
                    )
                face_indices[name, number] = len(files)
                files.append(file)
        preprocessing = Preprocessing(size, size, aligned=True)
        names = [name for name, _ in face_indices]
        identities = {name: i for i, name in enumerate(dict.fromkeys(names))}
        return cls(
            torch.stack([to_uint8(read_image(file, preprocessing)) for file in files]),
            torch.tensor([identities[name] for name in names]),
            torch.tensor([[face_indices[face] for face in pair] for pair in pairs.values()]),
            fold_count,
        )


def _parse_pairs_file(path: Path) -> tuple[int, dict[int, tuple[FaceId, FaceId]]]:
    """Return the number of folds, and the pairs by line number."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path} is over {MAX_BYTES:,} bytes. Pass a file of fewer pairs.")
        text = normalize("NFC", path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"{path} cannot be read ({error.strerror}). Check the path.") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    lines = {i: fields for i, line in enumerate(text.splitlines(), 1) if (fields := line.split())}
    first = next(iter(lines), 0)
    has_header = 0 < len(lines.get(first, ())) <= 2 and all(map(str.isdecimal, lines[first]))
    header = list(map(int, lines.pop(first))) if has_header else []
    pairs = {}
    for i, fields in lines.items():
        if len(fields) == 3:
            fields.insert(2, fields[0])
        if len(fields) != 4 or not all(x.isdecimal() and len(x) < 10 for x in fields[1::2]):
            raise InputError(
                f"Line {i} of {path} is not a pair. Write NAME 1 2 for two images of one person, "
                "or NAME 1 OTHER 2 for two people, separated by tabs or spaces."
            )
        pairs[i] = (fields[0], int(fields[1])), (fields[2], int(fields[3]))
    fold_count, matched_per_fold = [1, *header][-2:] if header else (1, len(pairs) / 2)
    expected_count = 2 * fold_count * matched_per_fold
    if not pairs or len(pairs) != expected_count:
        mismatch = f", and its header declares {expected_count}" if header else ""
        raise InputError(f"{path} has {len(pairs)} pairs{mismatch}. Pass the whole file.")
    return fold_count, pairs
