"""`penalty`, and the training strategy of each posterior."""

from torch import Tensor, nn

from libre_plug.conversion.state import get_converted_model
from libre_plug.posteriors import PosteriorConfig
from libre_plug.posteriors.dropout import DropoutConfig
from libre_plug.posteriors.full import FullConfig
from libre_plug.posteriors.mean_field import MeanFieldConfig
from libre_plug.posteriors.shared import SharedConfig
from libre_plug.training.base import TrainingStrategy
from libre_plug.training.shared.strategy import SharedStrategy
from libre_plug.training.weights.strategies import FullStrategy, MeanFieldStrategy
from libre_plug.utils.torch_internals import disable_compilation

_STRATEGIES: dict[type[PosteriorConfig], type[TrainingStrategy]] = {
    SharedConfig: SharedStrategy,
    FullConfig: FullStrategy,
    MeanFieldConfig: MeanFieldStrategy,
    DropoutConfig: TrainingStrategy,
}


def get_strategy(model: nn.Module) -> TrainingStrategy:
    """Return the model's strategy, which keeps its state from step to step."""
    converted = get_converted_model(model)
    training = converted.state.training
    if training.strategy is None:
        training.strategy = _STRATEGIES[type(converted.config.posterior)](converted)
    return training.strategy


@disable_compilation
def penalty(model: nn.Module) -> Tensor:
    """Return the weighted regularizer for the latest training pass. Add it to the loss.

    It is an ordinary scalar, so loss scaling, accumulation and clipping apply to it as they do to
    the rest. Shared candidates are fitted by their own solver during this call; the value then
    reports that solver's loss and gives no weight a gradient. After an eval-mode pass or under
    `no_grad` it is zero, so validation code may share the line. If the host multiplies its loss
    by the batch size, so does this. For a mean field it is the scaled KL term, to which the
    paper's recipe adds its margin.
    """
    return get_strategy(model).collect_penalty()
