"""The MC dropout baseline: the candidates are one block under C masks on its input."""

from dataclasses import dataclass
from typing import Any

from torch import Size, Tensor

from libre_plug.errors import ConversionError, require
from libre_plug.posteriors.base import Posterior, PosteriorConfig
from libre_plug.utils.modules import ForwardArguments
from libre_plug.utils.random import create_generator, draw_uniform

_TRAINING, _SCORING, _FRESH = range(3)


@dataclass(frozen=True)
class DropoutConfig(PosteriorConfig):
    """`rate` is the fraction of the block's input that each mask drops."""

    rate: float
    kind = "dropout"
    is_stochastic = True

    def __post_init__(self) -> None:
        super().__post_init__()
        require(0 < self.rate < 1, f"dropout must be in (0, 1), got {self.rate}.", ConversionError)

    def create_posterior(self, *args: Any) -> DropoutPosterior:
        return DropoutPosterior(self, *args)


class DropoutPosterior(Posterior[DropoutConfig]):
    """Scores with fixed masks, the same for every image, so that a verdict is reproducible.

    Training and attacks get fresh masks, which are independent of the fixed ones.
    """

    is_refined = True  # It has nothing to fit.

    def run_training(self, arguments: ForwardArguments) -> Tensor:
        return self._run_masked(arguments, arguments.batch.shape, _TRAINING, self.context.step)

    def run_candidate(self, index: int, arguments: ForwardArguments) -> Tensor:
        shape = arguments.batch.shape
        if self.context.options.fresh_draws:
            return self._run_masked(arguments, shape, _FRESH, *self.create_fresh_key())
        return self._run_masked(arguments, shape[1:], _SCORING, index)

    def _run_masked(self, arguments: ForwardArguments, shape: Size, *key: int) -> Tensor:
        is_kept = draw_uniform(shape, create_generator(self.seed, *key)) >= self.config.rate
        mask = is_kept.to(arguments.batch) / (1 - self.config.rate)
        return self.run_plain_block(arguments.select_rows(slice(None), arguments.batch * mask))
