"""The cases of `speed.py` that run inside a host: a title, the plain call and the detector's.

Optional dependencies are imported by the cases that use them.
"""

import copy
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from common import load_classifier

import libre_plug as libre
from libre_plug.adapters import classifier

# Timings do not depend on the fitted values, so small sets of random images suffice.
REFINEMENT_IMAGE_COUNT, CALIBRATION_IMAGE_COUNT = 16, 20
_BATCH_SIZE = 4
_YOLO_SCALE = libre.PixelScale()


def create_random_inputs(count, scale=classifier.IMAGENET, size=224, device="cpu"):
    """Return `count` distinct uniform-noise images, normalised with `scale`."""
    return scale.to_input(torch.rand(count, 3, size, size, device=device))


def refine_on_random_images(model, scale, size):
    inputs = create_random_inputs(REFINEMENT_IMAGE_COUNT, scale, size)
    return libre.refine(model, inputs.split(_BATCH_SIZE))


def calibrate_on_random_images(model, scale, size):
    inputs = create_random_inputs(CALIBRATION_IMAGE_COUNT, scale, size)
    libre.calibrate(model, inputs.split(_BATCH_SIZE))


def fit_on_random_images(model, scale=classifier.IMAGENET, size=224):
    """Refine and calibrate `model` on disjoint sets of random images, and return it."""
    calibrate_on_random_images(refine_on_random_images(model, scale, size), scale, size)
    return model


def load_sample_photograph():
    """Return an RGB photograph as a uint8 array `[400, 600, 3]`."""
    from libre_plug.cli.demo_photographs import load_photograph

    return np.array(load_photograph("coffee").resize((600, 400)))


def wrap_with_verdict(call, model):
    return lambda: (call(), libre.verdict(model).flagged)


def create_onnx_sessions(model, example):
    """Return onnxruntime sessions for the export's plain subgraph and for the whole export."""
    import onnx.utils
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Otherwise each session's idle threads compete with the other session for the cores.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    with TemporaryDirectory() as directory:
        paths = plain_path, detector_path = (
            Path(directory, "plain.onnx"),
            Path(directory, "detector.onnx"),
        )
        libre.export_onnx(model, detector_path, example)
        onnx.utils.extract_model(detector_path, plain_path, ["images"], ["output"])
        return [onnxruntime.InferenceSession(path, options) for path in paths]


def create_onnx_calls(sessions, inputs):
    return [partial(session.run, None, {"images": inputs.numpy()}) for session in sessions]


def generate_transformers_cases(args):
    plain, scale = load_classifier("vit")
    x = create_random_inputs(8, scale)
    model = fit_on_random_images(classifier.attach(copy.deepcopy(plain)), scale)
    for B in 1, 8:
        yield (
            f"transformers' ViT-B/16 and `verdict`, batch {B}",
            partial(plain, pixel_values=x[:B]),
            wrap_with_verdict(partial(model, pixel_values=x[:B]), model),
        )


def _generate_yolo_configurations(weights, repo=None):
    """Yield the plain model, the model calibrated at an image size, that size and a batch size."""
    from libre_plug.adapters import yolov5
    from libre_plug.adapters.yolo.checkpoint import read_checkpoint
    from libre_plug.adapters.yolo.host import YoloHost

    model = yolov5.attach(read_checkpoint(weights, repo).model)
    model = YoloHost().create_inference_model(refine_on_random_images(model, _YOLO_SCALE, 192))
    plain = libre.revert(copy.deepcopy(model))
    for size, batch_sizes in (320, [1]), (640, [1, 8]):
        calibrate_on_random_images(model, _YOLO_SCALE, size)
        for B in batch_sizes:
            yield plain, model, size, B


def generate_ultralytics_cases(args):
    if not args.yolo:
        return
    from ultralytics import YOLO

    thread_count, photograph = torch.get_num_threads(), load_sample_photograph()
    for plain, model, size, B in _generate_yolo_configurations(args.yolo):
        calls = []
        for network in plain, model:
            host = YOLO(args.yolo)
            host.model = network
            calls.append(
                partial(host.predict, [photograph] * B, verbose=False, batch=B, imgsz=size)
            )
            calls[-1]()
        torch.set_num_threads(thread_count)  # The host's first call lowers the count by 1.
        yield f"`YOLO.predict`, {size} px, batch {B}", *calls
        if B == 1:
            x = torch.rand(1, 3, size * 3 // 4 // 32 * 32, size)
            calls = create_onnx_calls(create_onnx_sessions(model, x), x)
            yield f"YOLO in onnxruntime, {size} px, batch 1", *calls


def generate_classic_yolo_cases(args):
    if not args.classic:
        return
    photograph = load_sample_photograph()
    for plain, model, size, B in _generate_yolo_configurations(*args.classic):
        from models.common import AutoShape  # `read_checkpoint` adds the checkout to `sys.path`.

        hosts = [AutoShape(copy.deepcopy(network), verbose=False) for network in (plain, model)]
        plain_call, detector_call = (partial(host, [photograph] * B, size) for host in hosts)
        yield (
            f"`AutoShape` and `verdict`, {size} px, batch {B}",
            plain_call,
            wrap_with_verdict(detector_call, hosts[1]),
        )


def generate_face_cases(args):
    if not args.faces:
        return
    from face_analysis import create_face_analysis
    from insightface.data import get_image

    from libre_plug.adapters import insightface, iresnet

    model = insightface.attach(insightface.from_onnx(args.faces[0]))
    apps, image = [create_face_analysis(*args.faces) for _ in range(2)], get_image("t1")
    insightface.install(apps[1], fit_on_random_images(model, model.pixel_scale, iresnet.SIDE))
    face = apps[0].get(image)[0]
    yield (
        "insightface, one face",
        *(partial(app.models["recognition"].get, image, face) for app in apps),
    )
    yield "`FaceAnalysis.get`, six faces", *(partial(app.get, image) for app in apps)
