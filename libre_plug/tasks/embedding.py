"""Models whose outputs are compared by cosine: face verification, dodging and impersonation."""

from typing import Any

import torch
from torch import Generator, Tensor, nn
from torch.nn.functional import normalize

from libre_plug import metrics
from libre_plug.attacks.gradients import Loss
from libre_plug.attacks.losses import embedding_loss
from libre_plug.conversion.state import get_pixel_scale
from libre_plug.data.pairs import Pairs
from libre_plug.data.pixels import PixelScale
from libre_plug.errors import InputError
from libre_plug.inference.ensemble import get_main_tensor
from libre_plug.tasks.base import AttackObjective, Task, register_task
from libre_plug.utils.random import (
    RandomPurpose,
    create_generator,
    draw_permutation,
    sample_gaussian,
)

_DEFAULT_FOLD_COUNT = 10
_BATCH_SIZE = 32


@register_task
class EmbeddingTask(Task):
    """Predictions are unit embeddings `[n, d]`, and labels are the embeddings they should match.

    `prepare_evaluation` sets the attributes.

    Attributes:
        embeddings: The model's embedding of every face of `pairs`.
        threshold: The cosine above which two faces match, chosen for the best accuracy on `pairs`.
        partners: For each face the index of a matched face, or its own index if it has none.
        order: The face indices in the order in which they are evaluated.
    """

    name = "embedding"
    uses_labels = True
    uses_identity_labels = True
    attack_prefixes = "dodging-", "impersonation-"
    runs_targeted_by_default = True

    def compute_unlabeled_attack_loss(self, output: Any, generator: Generator) -> Tensor:
        embeddings = get_main_tensor(output).float()
        # The cosine to the embedding itself is at its maximum, where the gradient is 0.
        # The factor keeps gradients from underflowing in a backbone that autocasts to float16.
        return 256 * torch.cosine_similarity(embeddings, sample_gaussian(embeddings, generator))

    def decode_output(self, model: nn.Module, output: Any) -> Tensor:
        return normalize(get_main_tensor(output).float().flatten(1))

    def compute_quality(self, predictions: Tensor, labels: Tensor) -> Tensor:
        return ((predictions * labels).sum(1) > self.threshold).float()

    def create_attack_loss(
        self, model: nn.Module, objective: AttackObjective, scale: PixelScale, clean: Tensor
    ) -> Loss:
        references = objective.labels
        if model is not self.model:  # A surrogate has its own embedding space.
            faces = self.pairs.faces[torch.cdist(references, self.embeddings).argmin(1)]
            face_scale = get_pixel_scale(model) or self.scale
            references = self.predict_images(model, face_scale, faces, _BATCH_SIZE)
        return embedding_loss(
            model,
            references,
            targeted=objective.targeted,
            threshold=self.threshold,
            margin=objective.margin,
            draws=objective.draws,
            pixel_scale=scale,
        )

    def sample_targets(self, labels: Tensor, class_count: int, seed: int) -> Tensor:
        """Return for each face the embedding of a random face of another person."""
        people, generator = self.pairs.people, create_generator(seed, RandomPurpose.ATTACK_TARGET)
        weights = ((people != person).float() for person in people[self.order[: len(labels)]])
        return self.embeddings[torch.cat([x.multinomial(1, generator=generator) for x in weights])]

    def prepare_evaluation(self, data: Any, scale: PixelScale, seed: int) -> None:
        if not isinstance(data, Pairs):
            raise InputError(
                f"A face model is evaluated on pairs, got {type(data).__name__}. "
                "Pass Pairs.read(path, folder), or --pairs on the command line."
            )
        self.pairs, self.scale = data, scale
        self.embeddings = self.predict_images(self.model, scale, data.faces, _BATCH_SIZE)
        self.threshold = metrics.best_threshold(self._compute_cosines(self.embeddings), data.same)
        indices = torch.arange(len(data.faces))
        first, second = data.index[data.same].T
        self.partners = indices.scatter(0, first, second).scatter(0, second, first)
        # Dodging needs another image of the same person, so faces that have one come first.
        generator = create_generator(seed, RandomPurpose.FACE_ORDER)
        shuffled = draw_permutation(len(indices), generator)
        self.order = shuffled[(self.partners == indices)[shuffled].argsort(stable=True)]
        self.attackable_count = int((self.partners != indices).sum())

    def collect_images(
        self, data: Any, scale: PixelScale, limit: int
    ) -> tuple[Tensor, Tensor | None]:
        return self.pairs.faces[self.order[:limit]], self.order[:limit]

    def resolve_labels(self, predictions: Tensor, labels: Tensor | None) -> Tensor:
        return self.embeddings[self.partners[self.order[: len(predictions)]]]

    def measure_accuracy(
        self,
        model: nn.Module,
        scale: PixelScale,
        images: Tensor,
        labels: Tensor,
        predictions: Tensor | None = None,
    ) -> dict[str, float]:
        """Return the verification accuracy and true-accept rates over all the pairs."""
        pairs, embeddings = self.pairs, self.embeddings
        if model is not self.model:
            embeddings = self.predict_images(model, scale, pairs.faces, _BATCH_SIZE)
        cosines, same = self._compute_cosines(embeddings), pairs.same
        rows = torch.arange(len(same))
        folds = rows * pairs.folds // len(rows) if pairs.folds > 1 else rows % _DEFAULT_FOLD_COUNT
        accuracy = {"verification": metrics.verification_accuracy(cosines, same, folds)}
        for key, rate in {"tar1": 0.01, "tar01": 0.001}.items():
            if (~same).sum() * rate >= 1:
                accuracy[key] = metrics.detection_rate(cosines[~same], cosines[same], rate)
        return accuracy

    def _compute_cosines(self, embeddings: Tensor) -> Tensor:
        return embeddings[self.pairs.index].prod(1).sum(1)
