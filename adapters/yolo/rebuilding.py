"""Repeats a conversion on a model that a YOLO trainer has rebuilt from its YAML."""

from torch import Size, nn

from libre_plug.conversion import convert
from libre_plug.conversion.config import ConversionConfig, Recipe
from libre_plug.conversion.state import ConvertedModel, get_converted_model
from libre_plug.errors import ConversionError
from libre_plug.scoring.fit_storage import BUFFER_PREFIX


def repeat_conversion(model: nn.Module, config: ConversionConfig, recipe: object = None) -> None:
    """Convert a rebuilt model as `config` says. A `recipe` must agree with it."""
    recipe = recipe.fill_from(config.recipe) if isinstance(recipe, Recipe) else recipe
    if recipe not in (None, config.recipe, config.recipe.name):
        raise ConversionError(
            f"The checkpoint was converted with {config.recipe}, got recipe={recipe!r}. "
            "Omit recipe=, or start from plain weights."
        )
    convert.install_conversion(model, config)


def restore_conversion(model: nn.Module, source: ConvertedModel, recipe: object) -> None:
    """Repeat the source's conversion, and copy the state of its converted blocks."""
    modules = dict(model.named_modules())
    blocks = {name: posterior.block for name, posterior in source.state.posteriors.items()}
    for name, block in blocks.items():
        if name not in modules or _get_plain_shapes(modules[name]) != _get_plain_shapes(block):
            raise ConversionError(
                f"The checkpoint's '{name}' does not fit this model: it is fused, or of another "
                "architecture. Build the model from the YAML of the unfused checkpoint."
            )
    repeat_conversion(model, source.config, recipe)
    for name, block in blocks.items():
        modules[name].load_state_dict(block.state_dict())
    get_converted_model(model).context.start_step(source.context.step)


def _get_plain_shapes(block: nn.Module) -> dict[str, Size]:
    return {key: x.shape for key, x in block.state_dict().items() if BUFFER_PREFIX not in key}
