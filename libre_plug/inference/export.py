"""`export_onnx`: the model and its detector as one graph."""

import copy
import json
import warnings
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from libre_plug.conversion.state import ConvertedModel, get_converted_model
from libre_plug.errors import CheckpointError, InputError, require_extra
from libre_plug.inference.checkpoint import METADATA_KEY
from libre_plug.inference.prediction import exceeds_threshold, predict, require_calibration
from libre_plug.scoring.calibration import Calibration
from libre_plug.utils.files import PathLike, atomic_write, check_writable
from libre_plug.utils.torch_internals import tree_leaves

_VERIFIED_BATCH_SIZES = (1, 3)
_RELATIVE_TOLERANCE = 1e-2


def export_onnx(model: nn.Module, path: PathLike, example: Tensor) -> None:
    """Write a calibrated model's outputs, then `uncertainty`, `score` and `flagged`, in float32.

    The input is called `images`. Its batch size is free, and its other sizes are the example's.
    An object detector has one `output`, its decoded predictions, as in its host's own export.

    The graph replaces `path` only if onnxruntime reproduces torch's results with it. Weights
    above 1.5 GiB go to the file `path` + ".data", which must stay beside the graph.
    """
    path = check_writable(path)
    with require_extra("onnx"):
        import onnxruntime  # noqa: F401
        import onnxscript  # noqa: F401
    converted = get_converted_model(model)
    if converted.config.posterior.is_stochastic:
        raise InputError("Dropout and mean-field candidates cannot be exported. Use FADE ones.")
    predict(model, example).flagged  # noqa: B018 - raises unless a calibration applies.
    graph = _ModelWithVerdict(converted, require_calibration(converted, example.shape)).eval()
    example = example[:3].detach().cpu().float()
    images = torch.cat([example, example.flip(-1), example.roll(1, -1)])[:3].contiguous()
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        expected = {size: graph(images[:size].clone()) for size in _VERIFIED_BATCH_SIZES}
        output_count = len(graph(images[:2].clone())) - 3
    names = ["output"] if output_count == 1 else [f"output{i}" for i in range(output_count)]
    with warnings.catch_warnings(), torch.autocast("cpu", enabled=False):
        # A detection head caches its anchors, here on a copy that is discarded.
        warnings.filterwarnings("ignore", "The tensor attributes .* were assigned during export")
        program = torch.onnx.export(
            graph,
            (images[:2].clone(),),  # One image would fix the batch size.
            input_names=["images"],
            output_names=[*names, "uncertainty", "score", "flagged"],
            dynamic_shapes=({0: "batch"},),
            verbose=False,
        )
    assert program is not None
    scale = converted.config.pixel_scale
    record = {"task": converted.config.task, "pixel_scale": scale and asdict(scale)}
    program.model.metadata_props[METADATA_KEY] = json.dumps(record)
    with atomic_write(path) as temporary_path:
        program.save(temporary_path, external_data=False)
        has_top_k = any(node.op_type == "TopK" for node in program.model.graph)
        if fault := _find_graph_fault(temporary_path, images, expected, graph, has_top_k=has_top_k):
            raise CheckpointError(
                f"{path} was not written: {fault}. Remove autocast, random layers and branches on "
                "the batch size from the model's eval-mode forward."
            )
        for data_path in set(temporary_path.parent.iterdir()) - {temporary_path}:
            with atomic_write(path.with_name(data_path.name)) as temporary_data_path:
                data_path.replace(temporary_data_path)


def _find_graph_fault(
    path: Path,
    images: Tensor,
    expected: dict[int, Any],
    graph: _ModelWithVerdict,
    *,
    has_top_k: bool,
) -> str | None:
    """Return how onnxruntime's results differ from `expected`, which is keyed by batch size."""
    import onnxruntime

    try:
        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        results = {size: session.run(None, {"images": images[:size].numpy()}) for size in expected}
    except Exception as error:  # onnxruntime's errors have no common base class.
        return f"onnxruntime rejects the graph ({error})"
    names, scores = [x.name for x in session.get_outputs()], graph.calibration.scores
    for size, arrays in results.items():
        # `flagged` follows from the score, and rounding may change it at the threshold.
        for name, array, target in zip(names[:-1], arrays, expected[size], strict=False):
            actual, target = torch.from_numpy(array).double(), target.double()
            if actual.shape != target.shape:
                return f"'{name}' has shape {array.shape}, and {tuple(target.shape)} in torch"
            unit = target.nan_to_num(0, 0, 0).abs().mean().item()
            unit = scores[-1] - scores[0] if name == "score" else unit
            is_close = actual.isclose(target, _RELATIVE_TOLERANCE, _RELATIVE_TOLERANCE * unit, True)
            # The runtimes break ties differently, so of top-k rows only the sort key must match.
            is_ranking = has_top_k and target.ndim == 3
            if not (is_close.all((0, 1)).any() if is_ranking else is_close.all()):
                error_size = (actual - target).abs().max()
                return f"'{name}' differs from torch's by {error_size:.3g} at batch size {size}"
    return None


class _ModelWithVerdict(nn.Module):
    def __init__(self, converted: ConvertedModel, calibration: Calibration) -> None:
        super().__init__()
        self.calibration = calibration
        self.root = copy.deepcopy(converted.root).to("cpu", torch.float32).requires_grad_(False)
        self.root.to(memory_format=torch.contiguous_format)
        for attributes in map(vars, self.root.modules()):
            # Mixed-precision libraries wrap `forward` in autocast, and keep the original here.
            if "_original_forward" in attributes:
                attributes["forward"] = attributes["_original_forward"]
        converted.state.host.prepare_for_export(self.root)

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        converted = get_converted_model(self.root)
        with converted.context.preserve_record():
            outputs = [x for x in tree_leaves(self.root(images)) if isinstance(x, Tensor)]
            score, uncertainty = converted.compute_score(), converted.compute_uncertainty()
        return *outputs, uncertainty, score, exceeds_threshold(score, self.calibration.threshold)
