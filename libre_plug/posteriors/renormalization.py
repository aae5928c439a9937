"""Give frozen BatchNorm the gradient of batch statistics, as batch renormalization does.

BatchNorm in train mode removes the part of the gradient that would shift or scale a channel for
the whole batch. Frozen BatchNorm passes that part to the trunk, where it is noise that costs
several points of accuracy under SGD. A candidate has too few rows to estimate it, so the block
runs once more on the whole batch.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from libre_plug.utils.modules import ForwardArguments
from libre_plug.utils.torch_internals import BatchNorm, substitute_parameters


@contextmanager
def renormalize_gradients(
    candidates: Sequence[nn.Module], arguments: ForwardArguments
) -> Iterator[None]:
    """Change the candidates' gradients. Their outputs stay exactly the same."""
    block, template = candidates[:2]  # The block contains the copies, and a copy does not.
    names = [name for name, module in template.named_modules() if isinstance(module, BatchNorm)]
    statistics: dict[str, tuple[Tensor, Tensor]] = {}

    def correct_gradient(name: str, norm: nn.Module, args: tuple[Tensor]) -> Tensor:
        (x,) = args
        if name not in statistics:
            axes = 0, *range(2, x.ndim)
            variance, mean = torch.var_mean(x.float(), axes, correction=0, keepdim=True)
            statistics[name] = mean, (variance + 1e-5).log() / 2
        mean, log_std = statistics[name]
        zero = mean - mean.detach() + (x - mean).detach() * (log_std - log_std.detach())
        return x - zero.to(x.dtype)

    with ExitStack() as stack:
        for candidate in candidates:
            for name in names:
                norm = candidate.get_submodule(name)
                stack.enter_context(norm.register_forward_pre_hook(partial(correct_gradient, name)))
        if names:
            weights = {
                id(p): block.get_parameter(k).detach() for k, p in template.named_parameters()
            }
            detached_block = substitute_parameters(template, weights)
            arguments.map_tensors(Tensor.clone).pass_to(detached_block.forward)
        yield
