"""`convert`, `attach`, which fills in a host's defaults, and `revert`."""

import copy
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from libre_plug.conversion.config import ConversionConfig, Recipe
from libre_plug.conversion.hooks import begin_forward
from libre_plug.conversion.host import Host, find_host
from libre_plug.conversion.selection import Selector, select_blocks
from libre_plug.conversion.state import (
    STATE_ATTRIBUTE,
    DetectorState,
    get_converted_model,
    is_converted,
)
from libre_plug.conversion.validation import check_plain_model, find_enclosing_block, inspect_blocks
from libre_plug.conversion.weight_digest import compute_weight_digest
from libre_plug.data.images import Preprocessing
from libre_plug.data.pixels import PixelScale
from libre_plug.errors import ConversionError
from libre_plug.posteriors import PosteriorConfig, Prior
from libre_plug.posteriors.context import ForwardContext
from libre_plug.posteriors.dropout import DropoutConfig
from libre_plug.posteriors.full import FullConfig
from libre_plug.posteriors.mean_field import MeanFieldConfig
from libre_plug.posteriors.shared import SharedConfig
from libre_plug.scoring.scorers import create_scorer
from libre_plug.utils.torch_internals import remove_instrumentation

_DEFAULT_RANK = 32


def convert[Model: nn.Module](
    model: Model,
    layer_selector: Selector,
    C: int = 20,
    *,
    rank: int | None = None,
    posterior: str = "fade",
    recipe: str | Recipe = "default",
    pixel_scale: PixelScale | None = None,
    jitter: float = 0.01,
    dropout: float = 0.2,
    prior: Prior | None = None,
    dataset_size: int | None = None,
    kl_weight: float | None = None,
    embedding: bool = False,
    task: str | None = None,
    seed: int = 0,
    example: Tensor | None = None,
    architecture: str | None = None,
    preprocessing: Preprocessing | None = None,
    classes: Sequence[str] | None = None,
) -> Model:
    """Turn the selected blocks into ensembles of C candidates, in place, and install the hooks.

    Call it before the optimizer is built. On an error the model is unchanged.

    Args:
        layer_selector: A module path, a glob, a module, a class, a predicate `(name, module)`,
            or a list of those.
        rank: None gives full candidates, C copies of the block. A number gives shared ones,
            offsets of at most that rank, which leave the model's output unchanged.
        posterior: "fade"; "dropout" for the MC dropout baseline, which needs no refinement; or
            "mean_field" for a Gaussian on each selected weight. Then the model itself may be
            selected, and the smallest block that holds the selection runs under C draws.
        recipe: "default", "paper" or a `Recipe`.
        pixel_scale: How the model's input relates to [0, 1] pixels. By default the one that the
            model states. With neither, training noise follows each batch's range.
        jitter: Relative noise on the full candidates' initial weights, or the Gaussians' initial
            std as a fraction of their tensor's root mean square.
        dropout: The fraction of each block's input that `posterior="dropout"` drops.
        prior: Of a mean-field posterior. By default N(0, 1).
        dataset_size, kl_weight: One of them scales a mean-field posterior's KL term: its sum over
            the weights is divided by the first, or its mean is multiplied by the second.
        embedding: The output is an embedding that is compared by cosine, and not class scores.
        task: The name of a registered `Task`. By default the host's, or else classification.
        seed: Fixes the jitter, the draws and the training noise. No global generator is used.
        example: An input batch, for a model that fails on trial inputs of common sizes.
        architecture, preprocessing, classes: Recorded for `save`. The command line needs the
            first two to use a checkpoint, and prints the third.
    """
    recipe = recipe if isinstance(recipe, Recipe) else Recipe(recipe)
    check_plain_model(model)
    _check_combination(posterior, rank, recipe, (prior, dataset_size, kl_weight))
    (host := find_host(model)).check_posterior(posterior)
    if recipe.is_paper:
        recipe = recipe.fill_from(host.get_defaults(model).paper_recipe)
    config: PosteriorConfig
    if posterior == "mean_field":
        names = select_blocks(model, layer_selector, allow_nested=True)
        spec, paths = find_enclosing_block(model, names, example)
        count = sum(model.get_submodule(spec.name).get_parameter(x).numel() for x in paths)
        kl_scale = _compute_kl_scale(dataset_size, kl_weight, count)
        config, specs = MeanFieldConfig(C, jitter, paths, prior or Prior(), kl_scale), [spec]
    else:
        config = FullConfig(C, jitter, recipe.draw) if rank is None else SharedConfig(C, rank)
        config = DropoutConfig(C, dropout) if posterior == "dropout" else config
        specs = list(inspect_blocks(model, select_blocks(model, layer_selector), config, example))
    config.check_blocks({spec.name: model.get_submodule(spec.name) for spec in specs})
    task = task or host.get_task_name(model) or ("embedding" if embedding else "classifier")
    conversion = ConversionConfig(
        tuple(specs), config, recipe, seed, pixel_scale or host.get_pixel_scale(model), task,
        architecture, preprocessing, None if classes is None else tuple(classes),
        compute_weight_digest(model),
    )  # fmt: skip
    install_conversion(model, conversion)
    return model


def attach[Model: nn.Module](
    model: Model,
    *,
    recipe: str | Recipe = "default",
    C: int = 20,
    layers: Selector | None = None,
    host: Host | None = None,
    **options: Any,
) -> Model:
    """`convert`, with the layers, the pixel scale and the recipe of the model's host filled in.

    The default recipe puts shared candidates on early and late blocks, and leaves the output
    unchanged. The paper's recipe puts full candidates on the late blocks alone. Repeating the
    call with the same settings changes nothing.

    Args:
        layers: A selector to use instead, which a model of an unknown family needs.
        host: By default the registered host that matches the model.
        options: Passed to `convert`. State `pixel_scale` if the model was trained with another
            normalization than its published weights.
    """
    is_module = isinstance(model, nn.Module)
    host = host or (find_host(model) if is_module else Host())
    network = host.get_network(model)
    if is_converted(network):
        # A framework may rerun the constructor that attached, on the model that it has restored.
        plain = revert(copy.deepcopy(network), keep=0)
        attach(plain, recipe=recipe, C=C, layers=layers, host=host, **options)
        if get_converted_model(plain).config == get_converted_model(network).config:
            return model
    check_plain_model(network)
    defaults = host.get_defaults(network)
    recipe = recipe if isinstance(recipe, Recipe) else Recipe(recipe)
    if recipe.is_paper:
        recipe = recipe.fill_from(defaults.paper_recipe)
    is_shared = not recipe.is_paper and options.get("posterior", "fade") == "fade"
    if layers is None:
        layers = defaults.layers if is_shared else defaults.final_layers or defaults.layers[-1:]
        if not layers:
            children = ", ".join(repr(name) for name, _ in network.named_children())
            raise ConversionError(
                f"attach() does not know the layers of this {type(network).__name__}. Select two "
                "early blocks and the last one before pooling, and state the input's "
                "normalization: attach(model, layers=[early, middle, last], "
                f"pixel_scale=PixelScale(mean, std)). The top level has {children}."
            )
    options = {"rank": _DEFAULT_RANK if is_shared else None, **defaults.options, **options}
    convert(network, layers, C, recipe=recipe, **options)
    return model


def revert[Model: nn.Module](model: Model, *, keep: int | str | None = None) -> Model:
    """Remove the candidates, the scorer and the hooks, in place.

    This is exact for shared or unrefined candidates. Trained full ones need `keep`: the index of
    the candidate that stays, or "mean" for the mean of their weights. A mean field keeps its means.
    """
    converted = get_converted_model(model)
    state, C = converted.state, converted.config.posterior.C
    if keep not in (None, "mean", *range(C)):
        raise ConversionError(f'keep must be from 0 to {C - 1}, or "mean", got {keep!r}.')
    for posterior in state.posteriors.values():
        posterior.check_removable(keep)
    for posterior in state.posteriors.values():
        posterior.reinstall_forward()
    remove_instrumentation(converted.root)
    for posterior in state.posteriors.values():
        posterior.remove(keep)
    state.scorer.remove()
    delattr(converted.root, STATE_ATTRIBUTE)
    return model


def install_conversion(model: nn.Module, config: ConversionConfig) -> None:
    """Carry out a conversion that has been validated."""
    host, context, posteriors = find_host(model), ForwardContext(), {}
    for index, spec in enumerate(config.blocks):
        block, seed = model.get_submodule(spec.name), config.get_block_seed(index)
        posteriors[spec.name] = config.posterior.create_posterior(block, spec, context, seed)
        posteriors[spec.name].install()
    device = next(model.parameters(), torch.empty(0)).device
    scorer = create_scorer(list(posteriors.values()), device)
    setattr(model, STATE_ATTRIBUTE, DetectorState(config, host, context, posteriors, scorer))
    host.install_hooks(model, begin_forward)


def _check_combination(
    posterior: str, rank: int | None, recipe: Recipe, mean_field_options: tuple[object, ...]
) -> None:
    if posterior not in ("fade", "mean_field", "dropout"):
        message = f'posterior must be "fade", "mean_field" or "dropout", got {posterior!r}.'
    elif rank is not None and posterior != "fade":
        message = f'rank={rank!r} requires posterior="fade", got {posterior!r}. Omit rank=.'
    elif rank is not None and recipe.is_paper:
        message = f'recipe="paper" trains full candidates, got rank={rank!r}. Omit rank=.'
    elif posterior != "mean_field" and any(x is not None for x in mean_field_options):
        message = 'prior=, dataset_size= and kl_weight= require posterior="mean_field". Omit them.'
    else:
        return
    raise ConversionError(message)


def _compute_kl_scale(dataset_size: int | None, kl_weight: float | None, count: int) -> float:
    """Return the factor on the KL term summed over `count` weights."""
    if kl_weight is None and dataset_size is not None and dataset_size >= 1:
        return 1 / dataset_size
    if dataset_size is None and kl_weight is not None and 0 <= kl_weight < math.inf:
        return kl_weight / count
    raise ConversionError(
        'posterior="mean_field" needs one of dataset_size= (the number of training images, >= 1) '
        "and kl_weight= (a factor >= 0 on the mean KL per weight), "
        f"got dataset_size={dataset_size} and kl_weight={kl_weight}."
    )
