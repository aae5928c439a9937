"""Grouping the copies of a photograph, also re-encoded or resized ones, by their thumbnails."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from PIL import Image
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

_THUMBNAIL_SIDE = 16
# By tolerance (the largest difference of two thumbnails, in grey levels), the most versions that a
# photograph may have. A larger group is a fixed camera's scene, and is split at the next tolerance.
_MAX_VERSION_COUNTS = {20: 16, 10: 8, 5: 8, 2: 8, 0: 8}
# Re-encoding changes a thumbnail far less than resampling, so equal sizes must match more closely.
_SAME_SIZE_FACTOR = 4
_SEARCH_DIMENSIONS, _MAX_BASIS_SAMPLES = 10, 1024


@dataclass(frozen=True, slots=True)
class ImageSummary:
    """A hash of an image's exact pixels, its grey thumbnail and its size. None is stored."""

    digest: bytes
    thumbnail: bytes
    size: tuple[int, int]

    @classmethod
    def from_image(cls, image: Image.Image) -> Self:
        thumbnail = image.convert("L").resize((_THUMBNAIL_SIDE,) * 2, Image.Resampling.BILINEAR)
        return cls(hashlib.sha256(image.tobytes()).digest(), thumbnail.tobytes(), image.size)


def select_distinct_images(summaries: Sequence[ImageSummary]) -> list[int]:
    """Return the index of one image in each group of copies, ascending.

    It is the copy with the lowest digest, so the choice depends on neither order nor quality.
    """
    selected: dict[int | bytes, int] = {}
    labels = _label_groups(set(summaries)) if summaries else {}
    for index, summary in sorted(enumerate(summaries), key=lambda item: item[1].digest):
        selected.setdefault(labels.get((summary.thumbnail, summary.size), summary.digest), index)
    return sorted(selected.values())


def _label_groups(summaries: set[ImageSummary]) -> dict[tuple[bytes, tuple[int, int]], int]:
    """Return the groups by thumbnail and size, but for those oversized at every tolerance."""
    keys, counts = zip(
        *sorted(Counter((x.thumbnail, x.size) for x in summaries).items()), strict=True
    )
    thumbnails = np.stack([np.frombuffer(thumbnail, np.uint8) for thumbnail, _ in keys])
    pairs, differences = _find_similar_pairs(thumbnails)
    first_sizes, second_sizes = np.array([size for _, size in keys])[pairs]
    differences[(first_sizes == second_sizes).all(1)] *= _SAME_SIZE_FACTOR
    labels: dict[tuple[bytes, tuple[int, int]], int] = {}
    for level, (tolerance, max_count) in enumerate(_MAX_VERSION_COUNTS.items()):
        edges = pairs[:, differences <= tolerance]
        graph = coo_array((np.ones(edges.shape[1]), tuple(edges)), shape=(len(thumbnails),) * 2)
        components = connected_components(graph, directed=False)[1]
        for i in np.flatnonzero(np.bincount(components, counts)[components] <= max_count):
            labels.setdefault(keys[i], level * len(keys) + int(components[i]))
    return labels


def _find_similar_pairs(thumbnails: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return index pairs `[2, n]` of near neighbours, and their largest differences `[n]`.

    A k-d tree over the principal components keeps the search near linear.
    """
    sample = thumbnails[:: len(thumbnails) // _MAX_BASIS_SAMPLES + 1].astype(np.float32)
    basis = np.linalg.svd(sample - sample.mean(0), full_matrices=False)[2][:_SEARCH_DIMENSIONS]
    points, (tolerance, max_count) = thumbnails @ basis.T, max(_MAX_VERSION_COUNTS.items())
    radius = tolerance * _THUMBNAIL_SIDE + 1
    _, neighbors = KDTree(points).query(points, max_count + 1, eps=1, distance_upper_bound=radius)
    pairs, differences = [], []
    for column in neighbors.T:
        first = np.flatnonzero(column < len(points))
        pairs.append(np.stack([first, column[first]]))
        differences.append(
            abs(thumbnails[first].astype(np.int16) - thumbnails[column[first]]).max(1)
        )
    return np.concatenate(pairs, 1), np.concatenate(differences)
