"""One pass over a set of images that measures the detector and every baseline."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from libre_plug.conversion.state import ConvertedModel
from libre_plug.data.pixels import PixelScale, from_uint8
from libre_plug.evaluation import baselines
from libre_plug.inference.ensemble import log_posterior_predictive
from libre_plug.inference.logits import to_logits, trace_activations
from libre_plug.inference.prediction import predict
from libre_plug.posteriors import Posterior
from libre_plug.tasks import Task
from libre_plug.utils.modules import ForwardArguments, move_to_model


@dataclass(frozen=True)
class Measurements:
    """One row per image.

    Attributes:
        predictions: The model's, as the task defines them.
        flagged: The model's verdict.
        scores: By detector, `[n]`. KD and LID are absent, since they need a reference set.
        features: Pooled features `[n, d]` of several layers. The last is the classifier's input.
    """

    predictions: Tensor
    flagged: Tensor
    scores: dict[str, Tensor]
    features: list[Tensor]


@dataclass(frozen=True)
class MeasurementCollector:
    """Measures uint8 images on a model that is in `evaluation_mode`."""

    task: Task
    converted: ConvertedModel
    scale: PixelScale
    baseline_names: tuple[str, ...]
    batch_size: int
    progress_bar: tqdm

    @property
    def last_posterior(self) -> Posterior[Any]:
        return list(self.converted.state.posteriors.values())[-1]

    def measure_images(self, images: Tensor) -> Measurements:
        """Return the measurements of all batches, on the CPU."""
        parts = [self._measure_batch(from_uint8(x)) for x in images.split(self.batch_size)]
        return Measurements(
            torch.cat([part.predictions for part in parts]).cpu(),
            torch.cat([part.flagged for part in parts]).cpu(),
            {key: torch.cat([part.scores[key] for part in parts]).cpu() for key in parts[0].scores},
            [torch.cat(x).cpu() for x in zip(*(part.features for part in parts), strict=True)],
        )

    @torch.no_grad()
    def compute_candidate_similarity(self, images: Tensor) -> Tensor:
        """Return the cosines `[C, C]` of the last block's candidate features, about their mean."""
        root = self.converted.root
        with self._capture_activations(len(images)) as (arguments, _):
            root(move_to_model(self.scale.to_input(from_uint8(images)), root))
        candidates = self.last_posterior.compute_candidate_features(arguments[-1])
        features = torch.stack(candidates).flatten(1).float().cpu()
        directions = nn.functional.normalize(features - features.mean(0), eps=1e-30)
        return directions @ directions.T

    @torch.no_grad()
    def _measure_batch(self, pixels: Tensor) -> Measurements:
        root, context, last = self.converted.root, self.converted.context, self.last_posterior
        candidates_decide = self.task.has_class_logits and not last.config.preserves_output
        needs_candidates = candidates_decide or self._selects_any(baselines.SOFTMAX_BASELINES)
        with (
            self._capture_activations(len(pixels)) as (arguments, features),
            context.use_options(keep_features="energy" in self.baseline_names),
            trace_activations() if self.task.has_class_logits else nullcontext(),
        ):
            result = predict(root, self.scale.to_input(pixels), candidates=needs_candidates)
        logits: Any = result.candidates
        if needs_candidates:
            logits = to_logits(logits, batch_ndim=2)
        if candidates_decide:
            predictions = log_posterior_predictive(logits)
        else:
            predictions = self.task.decode_output(root, result.output)
        measures = {
            "mc-dropout": lambda: baselines.compute_dropout_variance(last, arguments[-1]),
            "energy": lambda: baselines.compute_energy(context.record.features[last.spec.name]),
            "noise-level": lambda: baselines.estimate_noise_std(pixels),
            "softmax-variance": lambda: baselines.compute_softmax_variance(logits),
            "mutual-information": lambda: baselines.compute_mutual_information(logits),
        }
        scores = {"score": result.score, "uncertainty": result.uncertainty}
        scores |= {name: measures[name]() for name in measures if name in self.baseline_names}
        self.progress_bar.update(len(pixels))
        return Measurements(predictions, result.flagged, scores, list(features.values()))

    def _selects_any(self, names: tuple[str, ...]) -> bool:
        return any(name in self.baseline_names for name in names)

    @contextmanager
    def _capture_activations(
        self, B: int
    ) -> Iterator[tuple[list[ForwardArguments], dict[nn.Module, Tensor]]]:
        """Collect the last block's arguments, and pooled features in execution order."""
        root, posteriors = self.converted.root, self.converted.state.posteriors.values()
        arguments: list[ForwardArguments] = []
        features: dict[nn.Module, Tensor] = {}

        def store_arguments(_: nn.Module, args: Any, kwargs: Any) -> None:
            rows = ForwardArguments(args, kwargs).select_rows(slice(B))
            arguments.append(rows.map_tensors(Tensor.clone))

        # A posterior may call a copy of the hooked module, so `key` is bound at registration.
        def store_feature(key: nn.Module, _: nn.Module, args: Any, output: Any = None) -> None:
            x = args[0] if output is None else output
            if isinstance(x, Tensor) and x.ndim > 1:
                x = x[:B].float()
                pooled = x.flatten(2).mean(2) if x.ndim > 3 else x.mean(1) if x.ndim == 3 else x
                features[key] = pooled.clone()

        with ExitStack() as stack:
            block = self.last_posterior.block
            stack.enter_context(block.register_forward_pre_hook(store_arguments, with_kwargs=True))
            if self._selects_any(baselines.TRAINED_BASELINES):
                layers = [*list(root.children())[:-1], *(x.block for x in posteriors)]
                for layer in dict.fromkeys(layers):
                    stack.enter_context(layer.register_forward_hook(partial(store_feature, layer)))
                for head in [x for x in root.modules() if isinstance(x, nn.Linear)][-1:]:
                    hook = partial(store_feature, head)
                    stack.enter_context(head.register_forward_pre_hook(hook))
            yield arguments, features
