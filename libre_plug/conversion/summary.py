"""`summary`: what a conversion did and what it costs."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from libre_plug.conversion.state import ConvertedModel, get_converted_model
from libre_plug.conversion.validation import generate_trial_inputs
from libre_plug.utils.modules import eval_mode, move_to_model


@dataclass(frozen=True)
class BlockSummary:
    name: str
    kind: str
    added_parameters: int


@dataclass(frozen=True)
class Summary:
    """Prints as a short table.

    Attributes:
        compute: Inference FLOPs relative to the plain model's, or None if no input ran.
        image_count: The number of different images that refinement used. 0 if it is not known.
        calibrated: Whether a calibration is stored. `predict` checks that it is still valid.
    """

    blocks: tuple[BlockSummary, ...]
    plain_parameters: int
    added_parameters: int
    compute: float | None
    recipe: str
    refined: bool
    calibrated: bool
    image_count: int = 0

    def __str__(self) -> str:
        width = max(len(block.name) for block in self.blocks)
        compute = "unknown; pass example=" if self.compute is None else f"{self.compute:.3f}x"
        refined, calibrated = ("yes" if x else "no" for x in (self.refined, self.calibrated))
        lines = [f"{x.name:{width}}  {x.kind}  +{x.added_parameters:,}" for x in self.blocks]
        refined += f", on {self.image_count:,} images" * bool(self.image_count)
        lines += [
            f"Parameters: {self.plain_parameters:,} + {self.added_parameters:,}",
            f"Inference compute: {compute}",
            f"Recipe: {self.recipe}. Refined: {refined}. Calibrated: {calibrated}.",
        ]
        return "\n".join(lines)


def summary(model: nn.Module, *, example: Tensor | None = None) -> Summary:
    """Describe a converted model. FLOPs are counted on `example`, or on a trial input."""
    converted = get_converted_model(model)
    state, blocks = converted.state, []
    plain_count = sum(parameter.numel() for parameter in converted.root.parameters())
    for index, (name, posterior) in enumerate(state.posteriors.items()):
        count = sum(parameter.numel() for parameter in posterior.get_added_parameters())
        kind = f"{type(posterior.block).__name__}, {posterior.describe()}"
        blocks.append(
            BlockSummary(name or "all", kind, count + state.scorer.count_parameters(index))
        )
        plain_count -= count
    return Summary(
        blocks=tuple(blocks),
        plain_parameters=plain_count,
        added_parameters=sum(block.added_parameters for block in blocks),
        compute=_measure_relative_flops(converted, example),
        recipe=converted.config.recipe.name,
        refined=converted.is_refined,
        calibrated=state.calibration is not None,
        image_count=len(converted.get_refinement_hashes()),
    )


def _measure_relative_flops(converted: ConvertedModel, example: Tensor | None) -> float | None:
    from torch.utils.flop_counter import FlopCounterMode

    root, context = converted.root, converted.context
    for batch in generate_trial_inputs(root, example):
        counts = []
        for is_plain in False, True:
            options = context.use_options(plain_blocks=is_plain)
            with context.preserve_record(), options, eval_mode(root), torch.no_grad():
                try:
                    with FlopCounterMode(display=False) as counter:
                        root(move_to_model(batch[:1], root))
                except Exception:  # An input of the wrong size can fail in any way.
                    break
            counts.append(counter.get_total_flops())
        else:
            return counts[0] / counts[1] if counts[1] else None
    return None
