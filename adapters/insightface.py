"""The recognition models of insightface's ONNX packs, and verdicts inside its `FaceAnalysis`."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from libre_plug.adapters.classifier import attach_with_host
from libre_plug.adapters.iresnet import LAST_LAYER, ONNX_ARCHITECTURE, SIDE
from libre_plug.conversion.host import find_host
from libre_plug.conversion.state import require_pixel_scale
from libre_plug.data.images import open_image, to_pixels
from libre_plug.data.pixels import PixelScale
from libre_plug.errors import CheckpointError, ConversionError, InputError, require_extra
from libre_plug.inference import checkpoint
from libre_plug.inference.export import export_onnx
from libre_plug.utils.files import PathLike
from libre_plug.utils.random import create_generator, draw_uniform

with require_extra("faces"):
    import cv2
    import onnx
    import onnxruntime
    from insightface.model_zoo import ArcFaceONNX
    from insightface.utils.face_align import norm_crop

    from libre_plug.adapters.onnx_model import OnnxModel

_MIN_EQUAL_COSINE = 0.9999  # Two embeddings count as equal from this cosine on.


def from_onnx(source: PathLike | Any) -> OnnxModel:
    """Return a recognition model in torch, in eval mode. It is checked against onnxruntime.

    `source` is its `.onnx` file, or a `FaceAnalysis` that has it.
    """
    stock = _get_recognizer(source) if hasattr(source, "models") else _open_recognizer(source)
    _check_recognition_graph(stock.session, path := stock.model_file)
    try:
        model = OnnxModel.from_exported_graph(onnx.load(path))
        model.pixel_scale = PixelScale(stock.input_mean / 255, stock.input_std / 255)
        with torch.no_grad():
            embeddings = model(model.pixel_scale.to_input(_stack_crops(_create_probes())))
    except (RuntimeError, LookupError, TypeError, ValueError) as error:
        raise ConversionError(
            f"{path} cannot be imported into torch ({type(error).__name__}: {error}). Export it "
            "again with operator set 11, or convert its torch model with iresnet.attach()."
        ) from error
    if not _matches_probe_embeddings(stock, embeddings):
        raise ConversionError(
            f"In torch, {path} gives other embeddings than in onnxruntime. Export it again "
            "with operator set 11, or convert its torch model with iresnet.attach()."
        )
    return model


def attach(model: OnnxModel, **options: Any) -> OnnxModel:
    """As `iresnet.attach`, for a model from `from_onnx`."""
    if not isinstance(model, OnnxModel):
        raise ConversionError(f"Got a {type(model).__name__}. Pass what from_onnx() returns.")
    return attach_with_host(model, find_host(model), options, LAST_LAYER)


def load(path: PathLike) -> OnnxModel:
    """Return a model that `save` wrote after `attach`. Its ONNX file is not needed."""
    header = checkpoint.read_header(path)
    if header.config.architecture != ONNX_ARCHITECTURE or "graph" not in header.shapes:
        raise CheckpointError(f"{path} was not made from an ONNX model. Use libre_plug.load().")
    graph = checkpoint.read_tensor(path, "graph")
    model = OnnxModel.from_graph_buffer(graph, Path(path).stat().st_size)
    model.pixel_scale = require_pixel_scale(model, header.config.pixel_scale)
    return checkpoint.load(model, path)


def aligned_faces(app: Any, files: Iterable[PathLike]) -> Iterator[Tensor]:
    """Yield, for each image with faces, their crops as `app` makes them: RGB pixels in [0, 1]."""
    for file in files:
        image = np.ascontiguousarray(np.asarray(open_image(Path(file)))[..., ::-1])
        _, landmarks = app.det_model.detect(image)
        if len(landmarks):
            yield _stack_crops([norm_crop(image, points, SIDE) for points in landmarks])


def install(app: Any, detector: PathLike | nn.Module, *, new_embeddings: bool = False) -> None:
    """Give each face from `app.get(img)` an `uncertainty`, a `score` and `flagged`.

    Args:
        detector: A calibrated face model, or the file that `export_onnx` made of it.
        new_embeddings: Allow other embeddings than the pack's. Galleries must be enrolled again.
    """
    stock = _get_recognizer(app)
    if isinstance(detector, nn.Module):
        example = require_pixel_scale(detector).to_input(torch.zeros(1, 3, SIDE, SIDE))
        with TemporaryDirectory() as directory:
            export_onnx(detector, path := Path(directory, "detector.onnx"), example)
            return install(app, path, new_embeddings=new_embeddings)
    recognizer = Recognizer(detector, stock.session)
    embeddings = torch.from_numpy(recognizer.get_feat(_create_probes()))
    if not (new_embeddings or _matches_probe_embeddings(stock, embeddings)):
        raise InputError(
            "This detector gives other embeddings than the pack's model, so enrolled faces would "
            "no longer match. Make it from that model with the default recipe, or pass "
            "new_embeddings=True and enrol them again."
        )
    app.models["recognition"] = recognizer


class Recognizer(ArcFaceONNX):
    """Runs an exported detector. `ArcFaceONNX` rejects a graph with more than one output."""

    taskname, input_name, input_size = "recognition", "images", (SIDE, SIDE)

    def __init__(self, path: PathLike, stock_session: Any) -> None:
        providers = _get_providers(stock_session)
        self.session = _create_session(path, stock_session.get_session_options(), providers)
        self.graph_bytes = Path(path).read_bytes()
        metadata = self.session.get_modelmeta().custom_metadata_map
        record = json.loads(metadata.get(checkpoint.METADATA_KEY, "{}"))
        if record.get("task") != "embedding" or not record["pixel_scale"]:
            raise InputError(f"{path} is not an exported face model. Make one with export_onnx().")
        self.model_file, self.output_names = str(path), ["output"]
        self.input_shape = self.session.get_inputs()[0].shape
        self.output_shape = self.session.get_outputs()[0].shape
        mean, std = (set(record["pixel_scale"][key]) for key in ("mean", "std"))
        if self.input_shape[1:] != [3, SIDE, SIDE] or len(mean) > 1 or len(std) > 1:
            raise InputError(
                f"insightface passes faces of {SIDE} x {SIDE}, with one mean and std for all "
                f"channels, but {path} takes {self.input_shape[1:]} with {record['pixel_scale']}."
            )
        self.input_mean, self.input_std = 255 * mean.pop(), 255 * std.pop()

    def __getstate__(self) -> dict[str, Any]:
        """A session cannot be pickled and its file may be gone, so pickles hold the graph."""
        return vars(self) | {"session": _get_providers(self.session)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__ = state
        self.session = onnxruntime.InferenceSession(self.graph_bytes, None, state["session"])

    def get(self, img: np.ndarray, face: Any) -> np.ndarray:
        crop, mean = norm_crop(img, face.kps, SIDE), [self.input_mean] * 3
        blob = cv2.dnn.blobFromImage(crop, 1 / self.input_std, mean=mean, swapRB=True)
        embeddings, *verdict = self.session.run(None, {self.input_name: blob})
        face.embedding = embeddings[0]
        face.uncertainty, face.score, face.flagged = (x.item() for x in verdict)
        return face.embedding


def _get_recognizer(app: Any) -> Any:
    if "recognition" not in getattr(app, "models", ()):
        raise InputError("Pass a FaceAnalysis whose pack and allowed_modules have recognition.")
    return app.models["recognition"]


def _get_providers(session: Any) -> list[tuple[str, dict[str, str]]]:
    options = session.get_provider_options()
    return [(name, options[name]) for name in session.get_providers()]


def _create_session(path: PathLike, options: Any = None, providers: Any = None) -> Any:
    try:
        # `prepare` rebuilds the session, possibly after the file is deleted, so it gets bytes.
        source = Path(path).read_bytes() if providers else path
        return onnxruntime.InferenceSession(source, options, providers or ["CPUExecutionProvider"])
    except Exception as error:  # onnxruntime's errors have no common base class.
        raise CheckpointError(
            f"{path} is missing, damaged or not an ONNX model ({error}). Check the path."
        ) from error


def _open_recognizer(path: PathLike) -> Any:
    """Use insightface's class, which infers the normalisation from the graph."""
    _check_recognition_graph(session := _create_session(path), path)
    return ArcFaceONNX(str(path), session)


def _check_recognition_graph(session: Any, path: PathLike) -> None:
    inputs, outputs = session.get_inputs(), session.get_outputs()
    if checkpoint.METADATA_KEY in session.get_modelmeta().custom_metadata_map:
        cause = "is already an exported detector"
    elif len(outputs) != 1:
        cause = f"has {len(outputs)} outputs, as a face detector has, and not one embedding"
    elif (shapes := [x.shape[1:] for x in inputs]) != [[3, SIDE, SIDE]]:
        cause = f"takes {shapes}, and not one [3, {SIDE}, {SIDE}] face"
    elif len(outputs[0].shape) != 2 or inputs[0].type != "tensor(float)":
        cause = f"maps a {inputs[0].type} to {outputs[0].shape}, and not float32 to an embedding"
    else:
        return
    raise ConversionError(f"{path} {cause}. Pass a recognition model, such as w600k_r50.onnx.")


def _create_probes() -> list[np.ndarray]:
    """Return two smooth random images in the format of insightface's crops."""
    coarse = draw_uniform((2, 3, 14, 14), create_generator(0))
    smooth = nn.functional.interpolate(coarse, SIDE, mode="bilinear")
    return list((smooth * 255).byte().permute(0, 2, 3, 1).contiguous().numpy())


def _stack_crops(crops: list[np.ndarray]) -> Tensor:
    """Convert 8-bit BGR crops to RGB pixels, `[n, 3, H, W]`."""
    return torch.stack([to_pixels(crop[..., ::-1]) for crop in crops])


def _matches_probe_embeddings(stock: Any, actual: Tensor) -> bool:
    expected = torch.from_numpy(np.concatenate([stock.get_feat(x) for x in _create_probes()]))
    if expected.shape != actual.shape:
        return False
    return bool(torch.cosine_similarity(expected, actual).min() >= _MIN_EQUAL_COSINE)
