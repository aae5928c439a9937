"""The plain-data description of a conversion, which checkpoints store as JSON."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self

from libre_plug.data.images import Preprocessing
from libre_plug.data.pixels import PixelScale
from libre_plug.errors import ConversionError
from libre_plug.posteriors import CONFIG_TYPES, BlockSpec, PosteriorConfig
from libre_plug.utils.records import normalize_fields, to_python_scalar


@dataclass(frozen=True)
class Recipe:
    """How the candidates are trained. A field that is None takes the value of the model's host.

    Attributes:
        name: "default" (log-contrast against one-step attacks) or "paper" (Eq. 9 and 10).
        alpha: Weight of the regularizer in the loss.
        gamma: The margin of Eq. 10, as a mean over feature elements. If the host sets none
            either, it is a tenth of each block's mean square feature. Paper recipe only.
        noise: Range of the budget of Eq. 9, in [0, 1] pixel units. Paper recipe only.
        blur: Probability that the noise of a step is blurred. Paper recipe only.
        draw: One candidate per "image" (Eq. 8) or per "batch" (Eq. 7) in a training pass.
    """

    name: str = "default"
    alpha: float | None = None
    gamma: float | None = None
    noise: tuple[float, float] | None = None
    blur: float | None = None
    draw: str = "image"

    def __post_init__(self) -> None:
        normalize_fields(self, ConversionError)
        if self.noise is not None:
            object.__setattr__(self, "noise", tuple(map(to_python_scalar, self.noise)))
        low, high = (0, 0) if self.noise is None else self.noise
        for name, requirement, is_valid in (
            ("name", '"default" or "paper"', self.name in ("default", "paper")),
            ("alpha", ">= 0", self.alpha is None or self.alpha >= 0),
            ("gamma", "> 0", self.gamma is None or self.gamma > 0),
            ("noise", "(low, high) in [0, 1]", 0 <= low <= high <= 1),
            ("blur", "in [0, 1]", self.blur is None or 0 <= self.blur <= 1),
            ("draw", '"image" or "batch"', self.draw in ("image", "batch")),
        ):
            if not is_valid:
                value = getattr(self, name)
                raise ConversionError(f"The recipe's {name} must be {requirement}, got {value!r}.")

    @property
    def is_paper(self) -> bool:
        return self.name == "paper"

    def fill_from(self, defaults: Recipe) -> Self:
        """Return this recipe with the values of `defaults` in its unset fields."""
        return replace(
            self, **{k: getattr(defaults, k) for k, x in vars(self).items() if x is None}
        )


_GENERIC_RECIPE = Recipe(alpha=1.0, noise=(8 / 255, 32 / 255), blur=0.03)


@dataclass(frozen=True)
class ConversionConfig:
    """Everything that is needed to repeat a conversion on the plain architecture.

    Attributes:
        blocks: In execution order.
        task: The name of a registered `Task`.
        weight_digest: `compute_weight_digest` of the plain model, when it was converted.
    """

    blocks: tuple[BlockSpec, ...]
    posterior: PosteriorConfig
    recipe: Recipe
    seed: int
    pixel_scale: PixelScale | None
    task: str = "classifier"
    architecture: str | None = None
    preprocessing: Preprocessing | None = None
    classes: tuple[str, ...] | None = None
    weight_digest: str | None = field(default=None, repr=False, compare=False)

    def __post_init__(self) -> None:
        normalize_fields(self, ConversionError)
        object.__setattr__(self, "recipe", self.recipe.fill_from(_GENERIC_RECIPE))
        if len({block.name for block in self.blocks}) != len(self.blocks) or not self.blocks:
            raise ConversionError(f"blocks must be distinct and not empty, got {self.blocks}.")
        object.__setattr__(self, "classes", tuple(map(str, self.classes)) if self.classes else None)

    def get_block_seed(self, index: int) -> int:
        return self.seed * len(self.blocks) + index

    def to_dict(self) -> dict[str, Any]:
        record = asdict(self)
        record["posterior"]["kind"] = self.posterior.kind
        return record

    @classmethod
    def from_dict(cls, record: dict[str, Any]) -> Self:
        """Invert `to_dict`, also after a round trip through JSON."""
        posterior = dict(record["posterior"])
        scale, preprocessing = record["pixel_scale"], record["preprocessing"]
        nested: dict[str, Any] = {
            "blocks": tuple(BlockSpec(**block) for block in record["blocks"]),
            "posterior": CONFIG_TYPES[posterior.pop("kind")](**posterior),
            "recipe": Recipe(**record["recipe"]),
            "pixel_scale": None if scale is None else PixelScale(**scale),
            "preprocessing": None if preprocessing is None else Preprocessing(**preprocessing),
        }
        return cls(**(record | nested))
