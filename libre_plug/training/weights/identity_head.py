"""The losses that train face embeddings: Softmax, CosFace and ArcFace."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, normalize

from libre_plug.data.batches import check_labels
from libre_plug.errors import InputError

_LOGIT_SCALE = 64.0
# How each loss changes the cosine to a face's own class centre, with the published margins.
MARGINS: dict[str, Callable[[Tensor], Tensor]] = {
    "softmax": lambda cosine: cosine,
    "cosface": lambda cosine: cosine - 0.35,
    "arcface": lambda x: (x.clamp(-0.999999, 0.999999).acos() + 0.5).clamp_max(torch.pi).cos(),
}


class IdentityHead(nn.Module):
    """A class centre for each identity, and a loss on embeddings against them.

    Released backbones have no centres, and random ones would destroy the embedding, so they start
    at each identity's mean. Softmax is a plain linear layer, which starts with the same logits.
    """

    def __init__(self, loss: str, batches: Iterable[tuple[Tensor, Tensor]]) -> None:
        super().__init__()
        sums: dict[int, Tensor] = {}
        norms = []
        for embeddings, identities in batches:
            people = check_labels(identities, 2**62).tolist()
            for identity, embedding in zip(people, normalize(embeddings), strict=True):
                sums[identity] = sums.get(identity, 0) + embedding
            norms.append(embeddings.norm(dim=1))
        if len(sums) < 2:
            raise InputError("A face loss needs at least two people. Add more, or drop the labels.")
        self.loss, self.mean_norm = loss, torch.cat(norms).mean().item()
        self.rows = {identity: row for row, identity in enumerate(sorted(sums))}
        self.centres = nn.Parameter(normalize(torch.stack([sums[key] for key in self.rows])))

    def forward(self, embeddings: Tensor, identities: Tensor) -> Tensor:
        people = check_labels(identities, 2**62).tolist()
        if unknown := set(people) - self.rows.keys():
            raise InputError(
                f"Person {min(unknown)} was not in the first pass over the data. "
                "Use a loader that drops no images."
            )
        rows = torch.tensor([self.rows[x] for x in people], device=embeddings.device)
        if self.loss == "softmax":
            logits = embeddings / self.mean_norm @ self.centres.T
        else:
            logits = normalize(embeddings) @ normalize(self.centres).T
        target_logits = MARGINS[self.loss](logits.gather(1, rows[:, None]))
        return cross_entropy(_LOGIT_SCALE * logits.scatter(1, rows[:, None], target_logits), rows)
