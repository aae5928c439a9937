"""Full FADE (Eq. 6): C trainable copies of a block on one shared trunk."""

import copy
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import psutil
import torch
from torch import Generator, Tensor, nn

from libre_plug.errors import ConversionError
from libre_plug.posteriors.base import Posterior, PosteriorConfig, check_jitter
from libre_plug.posteriors.renormalization import renormalize_gradients
from libre_plug.utils.modules import ForwardArguments, eval_mode
from libre_plug.utils.random import RandomPurpose, create_generator, draw_normal
from libre_plug.utils.torch_internals import BatchNorm, disable_compilation, list_modules

_COPIES = "libre_candidates"


def draw_per_image(C: int, B: int, generator: Generator) -> Tensor:
    """Eq. 8: return an independent candidate index for each image, `[B]`."""
    return torch.randint(C, (B,), generator=generator, device="cpu")


def draw_per_batch(C: int, B: int, generator: Generator) -> Tensor:
    """Eq. 7: return one candidate index for the whole batch, `[B]`."""
    return draw_per_image(C, 1, generator).expand(B)


@dataclass(frozen=True)
class FullConfig(PosteriorConfig):
    """`jitter` is the relative noise on the copies' initial weights. `draw` is the recipe's."""

    jitter: float
    draw: str = "image"
    kind = "full"
    trains_weights = True
    needs_feature_shape = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_jitter(self.jitter)

    def create_posterior(self, *args: Any) -> FullPosterior:
        return FullPosterior(self, *args)

    def find_faults(self, model: nn.Module, name: str) -> Iterator[str]:
        block = model.get_submodule(name)
        inside, overall = (
            Counter(id(parameter) for _, parameter in m.named_parameters(remove_duplicate=False))
            for m in (block, model)
        )
        if not inside:
            yield "has no weights to vary. Select a block that has some, or pass rank=."
        elif any(overall[key] > count for key, count in inside.items()):
            yield "has weights tied to the rest of the model. Untie them, or pass rank=."
        if any(isinstance(m, BatchNorm) and m.running_var is None for m in block.modules()):
            yield "has BatchNorm with no running statistics to freeze. Pass rank=."
        try:
            copy.deepcopy(block)
        except (RuntimeError, TypeError) as error:
            yield f"cannot be copied ({error}). Select another block, or pass rank=."

    def find_mismatches(self, block: nn.Module, tensor_count: int) -> list[str]:
        return [f"the file does not hold {self.C} candidates"] if tensor_count < self.C else []

    def check_blocks(self, blocks: dict[str, nn.Module]) -> None:
        tensors = [x for block in blocks.values() for x in (*block.parameters(), *block.buffers())]
        required, device = (self.C - 1) * sum(x.nbytes for x in tensors), tensors[0].device
        is_cuda = device.type == "cuda"
        free = torch.cuda.mem_get_info(device)[0] if is_cuda else psutil.virtual_memory().available
        if required > free and device.type != "meta":
            raise ConversionError(
                f"C={self.C} copies of {list(blocks)} need {required / 1e9:.1f} GB, and "
                f"{free / 1e9:.1f} GB are free. Lower C, select a smaller block, or pass rank=."
            )
        for name, block in blocks.items():
            variances = [m.running_var for m in block.modules() if isinstance(m, BatchNorm)]
            if any(x is not None and not x.is_meta and x.eq(1).all() for x in variances):
                warnings.warn(
                    f"'{name}' has BatchNorm that was never trained, and full candidates freeze "
                    "its statistics. Load pre-trained weights before converting.",
                    stacklevel=3,
                )


class CandidateCopies(nn.ModuleDict):
    """Candidates 1 to C - 1, by index. It is the identity to a parent that calls every child."""

    def forward(self, x: Tensor) -> Tensor:
        return x


class FullPosterior(Posterior[FullConfig]):
    """Runs one candidate per image in training, and all C at inference.

    Candidate 0 is the block itself. The copies start with each weight multiplied by
    `1 + jitter * N(0, 1)`, since identical candidates get no gradient from the regularizer.

    Candidates always run in eval mode: batch statistics over the few rows that each one receives,
    dropout and stochastic depth would all be measured as disagreement.

    Attributes:
        copies_path: The path of the `CandidateCopies` within the block.
    """

    copies_path: str

    @property
    def candidates(self) -> list[nn.Module]:
        return [self.block, *self.block.get_submodule(self.copies_path).children()]

    @property
    def is_refined(self) -> bool:
        """Whether any copy has left its initial weights by more than half-precision rounding."""
        weights = {name: group[0].detach() for name, group in self.group_parameters().items()}
        return any(
            not torch.allclose(candidate.get_parameter(name), initial, 2e-2, 2e-7)
            for index, candidate in enumerate(self.candidates[1:], 1)
            for name, initial in self._add_jitter(index, weights, list(weights))
        )

    def group_parameters(self) -> dict[str, list[nn.Parameter]]:
        """Return, for each parameter of the plain block, its C versions."""
        candidates = self.candidates
        names = [name for name, _ in candidates[1].named_parameters()]
        return {name: [module.get_parameter(name) for module in candidates] for name in names}

    def get_added_parameters(self) -> list[nn.Parameter]:
        return list(self.block.get_submodule(self.copies_path).parameters())

    def get_candidate_parameters(self) -> list[Tensor]:
        return list(self.block.parameters())

    def get_frozen_modules(self) -> list[nn.Module]:
        return list_modules(self.block)

    def install(self, copies: list[nn.Module] | None = None) -> None:
        """Add the given copies of the block, or else new ones with jitter."""
        if copies is None:
            weights = dict(self.block.named_parameters())
            copies = [copy.deepcopy(self.block) for _ in range(self.config.C - 1)]
            with torch.no_grad():
                for index, candidate in enumerate(copies, 1):
                    for name, initial in self._add_jitter(index, weights, list(weights)):
                        candidate.get_parameter(name).copy_(initial)
        self.copies_path = _find_copies_path(self.block)
        holder = CandidateCopies({str(index): module for index, module in enumerate(copies, 1)})
        holder.training = self.block.training
        self.block.set_submodule(self.copies_path, holder)
        super().install()

    def check_removable(self, keep: int | str | None) -> None:
        if keep is None and self.is_refined:
            raise ConversionError(
                f"The candidates of '{self.spec.name}' have been trained and differ. "
                'Pass keep= with the index of the one to keep, or "mean".'
            )

    @torch.no_grad()
    def remove(self, keep: int | str | None) -> None:
        candidates, groups = self.candidates, self.group_parameters()
        delattr(self.block.get_submodule(self.copies_path.rpartition(".")[0]), _COPIES)
        super().remove(keep)
        if keep == "mean":
            for group in groups.values():
                group[0].copy_(torch.stack(list(group)).mean(0))
        elif keep:
            self.block.load_state_dict(candidates[int(keep)].state_dict())

    def complete_plain_state(self, state: dict[str, Tensor], prefix: str) -> None:
        copies_prefix, template = f"{prefix}{self.copies_path}.", self.candidates[1]
        if any(key.startswith(copies_prefix) for key in state):
            return
        plain = {key: state[prefix + key] for key in template.state_dict() if prefix + key in state}
        names = [name for name, _ in template.named_parameters()]
        for index in range(1, self.config.C):
            initial = {key: x.clone() for key, x in plain.items()}
            initial.update(self._add_jitter(index, plain, names))
            state.update({f"{copies_prefix}{index}.{key}": x for key, x in initial.items()})

    def run_candidate(self, index: int, arguments: ForwardArguments) -> Tensor:
        # A block may write to its input, which the other candidates still need.
        return self._run_module(self.candidates[index], arguments.map_tensors(Tensor.clone))

    def iterate_candidates(self, arguments: ForwardArguments) -> Iterator[Tensor]:
        *others, last = self.candidates
        for candidate in others:
            yield self._run_module(candidate, arguments.map_tensors(Tensor.clone))
        # The host may rely on what the block writes to its input, so one candidate gets it as is.
        yield self._run_module(last, arguments)

    def run_inference(self, arguments: ForwardArguments) -> Tensor:
        options = self.context.options
        if options.candidate_gradients:
            with torch.enable_grad():
                return super().run_inference(arguments).detach()
        if options.candidate_indices is None:
            return super().run_inference(arguments)
        features = (self._route(indices, arguments) for indices in options.candidate_indices)
        return self.reduce_candidates(arguments, features)

    @disable_compilation  # Each step routes different rows, which no compiled graph would match.
    def run_training(self, arguments: ForwardArguments) -> Tensor:
        batch, context = arguments.batch, self.context
        features = self._update_cumulative_statistics(arguments)
        if features and not torch.is_grad_enabled():
            return torch.stack(features).mean(0)  # Later layers are refilling theirs from it.
        draw = draw_per_image if self.config.draw == "image" else draw_per_batch
        indices = draw(self.config.C, len(batch), create_generator(self.seed, context.step))
        is_coupled = context.trunk_uses_batch_statistics and batch.requires_grad and len(batch) > 1
        correction = renormalize_gradients(self.candidates, arguments)
        with eval_mode(self.block), correction if is_coupled else nullcontext():
            feature = self._route(indices, arguments)
        # Adding zero puts idle candidates in the graph, as DDP and weight decay require.
        sums = [parameter.sum(dtype=torch.float32) for parameter in self.block.parameters()]
        return feature + (0 * torch.stack(sums).sum()).to(feature.dtype)

    @torch.no_grad()
    def _update_cumulative_statistics(self, arguments: ForwardArguments) -> list[Tensor]:
        """Refill the statistics that weight averaging has reset, as `momentum=None` signals.

        Return the candidates' features under batch statistics, or none if nothing was reset.
        """
        norms = [m for m in list_modules(self.block) if isinstance(m, BatchNorm)]
        if not any(norm.training and norm.momentum is None for norm in norms):
            return []
        return [self.run_candidate(index, arguments) for index in range(self.config.C)]

    def _run_module(self, candidate: nn.Module, arguments: ForwardArguments) -> Tensor:
        """Skip the hooks of a copy: a host's hook on the block must fire once per pass."""
        if candidate is self.block:
            return self.run_plain_block(arguments)
        return arguments.pass_to(candidate.forward)

    def _route(self, indices: Tensor, arguments: ForwardArguments) -> Tensor:
        """Return row i under candidate `indices[i]`."""
        device, candidates = arguments.batch.device, self.candidates
        groups = {c: (indices == c).nonzero()[:, 0].to(device) for c in indices.unique().tolist()}
        if sum(x.shape[:1] == indices.shape for x in arguments.tensors) > 1:
            # A second argument may have B rows by coincidence, so slicing it is not safe.
            parts = [self.run_candidate(c, arguments)[rows] for c, rows in groups.items()]
        else:
            parts = [
                self._run_module(candidates[c], arguments.select_rows(rows))
                for c, rows in groups.items()
            ]
        return torch.cat(parts)[torch.cat(list(groups.values())).argsort()]

    def _add_jitter(
        self, index: int, weights: Mapping[str, Tensor], names: list[str]
    ) -> Iterator[tuple[str, Tensor]]:
        """Yield a copy's initial weights. Neighbours get opposite noise, which keeps the mean."""
        for position, name in enumerate(names):
            if (weight := weights.get(name)) is not None and weight.is_floating_point():
                key = self.seed, (index + 1) // 2, position, RandomPurpose.POSTERIOR
                noise = draw_normal(weight.shape, create_generator(*key)).to(weight.device)
                factor = 1 + (-1) ** index * self.config.jitter * noise
                yield name, (weight * factor).to(weight.dtype)


def _find_copies_path(module: nn.Module) -> str:
    """A container would count the copies as a member, so they go to its last one with weights.

    In both cases their parameters follow the block's, an order that optimizer states depend on.
    """
    if isinstance(module, nn.Sequential | nn.ModuleDict | nn.ModuleList):
        for name, member in reversed(list(module.named_children())):
            if any(True for _ in member.parameters()):
                return f"{name}.{_find_copies_path(member)}"
    return _COPIES
