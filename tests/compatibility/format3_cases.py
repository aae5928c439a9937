"""The cases in tests/data/format3, which commit 46b7ad5 (release 0.3.1) wrote.

This module uses only the documented API, so it runs at that commit and at every later one. Host
libraries are imported on first use. A case whose host is "yolov5" needs a checkout of the classic
repository on `sys.path`, also for unpickling.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import tiny
import torch
from torch import Tensor, nn
from torchvision.models.convnext import CNBlock
from torchvision.models.resnet import BasicBlock
from torchvision.ops import Permute

import libre_plug as libre
from libre_plug.adapters import classifier, yolov5

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "data" / "format3"
ONNX_SOURCE_PATH = FIXTURE_DIRECTORY / "onnx_source.onnx"
FILE_SUFFIXES = {
    "safetensors": ".safetensors",  # libre.save(model, path)
    "state_dict": ".state_dict.pt",  # torch.save(model.state_dict(), path)
    "pickle": ".pickle.pt",  # torch.save(model, path), or a YOLO host's float16 checkpoint dict
    "save_pretrained": ".save_pretrained",  # A directory with config.json and model.safetensors
    "expected": ".json",  # The result of compute_results
}
YOLO_HOSTS = ("ultralytics", "yolov5")
CALIBRATION_IMAGE_COUNT = 19
FALSE_ALARM_RATE = 0.1

# At stride 4 the feature map has 104 cells per side. From 100, the variance is subsampled.
_YOLO_IMAGE_SIZE = 416
_LETTERBOX_VALUE = 114 / 255
# One per test image, in 8-bit levels. The largest activates the score's noise penalty.
_NOISE_AMPLITUDES = (0, 0, 0, 2, 8, 64)
_SUMMARY_VALUE_COUNT = 8
_IDENTITY_SCALE = libre.PixelScale()
_SYMMETRIC_SCALE = libre.PixelScale(0.5, 0.5)


@dataclass(frozen=True)
class Case:
    """One refined and calibrated model.

    Attributes:
        build_model: Returns the plain architecture. Its weights are not the fixture's.
        convert_model: Converts that model in place, as the fixture was converted, and returns it.
        host: "torch", "transformers", "onnx", "ultralytics" or "yolov5".
        file_kinds: The keys of `FILE_SUFFIXES` for which a model file exists.
        dtype: Of the model when the expected results were computed.
        is_ema_copy: The stored model is a deep copy that a trainer updated as its EMA.
    """

    name: str
    build_model: Callable[[], nn.Module]
    convert_model: Callable[[nn.Module], nn.Module]
    host: str = "torch"
    image_size: int = 16
    pixel_scale: libre.PixelScale = _IDENTITY_SCALE
    file_kinds: tuple[str, ...] = ("safetensors", "state_dict", "pickle")
    dtype: torch.dtype = torch.float32
    is_ema_copy: bool = False

    def get_path(self, file_kind: str) -> Path:
        return FIXTURE_DIRECTORY / f"{self.name}{FILE_SUFFIXES[file_kind]}"

    def read_expected_results(self) -> dict[str, Any]:
        return json.loads(self.get_path("expected").read_text("utf-8"))

    def create_clean_inputs(self, image_count: int, seed: int) -> Tensor:
        return self.pixel_scale.to_input(_create_images(image_count, seed, self.image_size))

    def create_calibration_inputs(self) -> Tensor:
        return self.create_clean_inputs(CALIBRATION_IMAGE_COUNT, seed=1)

    def create_test_inputs(self) -> Tensor:
        """Return three clean and three noisy inputs. For YOLO, indices 1 and 4 are letterboxed."""
        pixels = _create_images(len(_NOISE_AMPLITUDES), 2, self.image_size)
        uniform = torch.rand(pixels.shape, generator=torch.Generator().manual_seed(3))
        amplitudes = torch.tensor(_NOISE_AMPLITUDES).view(-1, 1, 1, 1) / 255
        pixels = (pixels + amplitudes * (uniform - 0.5).sign()).clamp(0, 1)
        if self.host in YOLO_HOSTS:
            pixels[1, :, :70] = pixels[1, :, -70:] = _LETTERBOX_VALUE
            pixels[4, :, :, :52] = pixels[4, :, :, -52:] = _LETTERBOX_VALUE
        return self.pixel_scale.to_input(pixels)

    def load_model(self, file_kind: str) -> nn.Module:
        """Return the stored model in eval mode, restored as the manual describes.

        A `state_dict` and a `save_pretrained` directory hold no calibration, so those models are
        calibrated again on the original inputs.
        """
        path = self.get_path(file_kind)
        if file_kind == "pickle":
            stored = torch.load(path, weights_only=False)
            return (stored["model"].float() if self.host in YOLO_HOSTS else stored).eval()
        if file_kind == "safetensors" and self.host == "onnx":
            from libre_plug.adapters import insightface

            return insightface.load(path).eval()
        if file_kind == "safetensors":
            return libre.load(self.build_model(), path).eval()
        model = self.convert_model(self.build_model().eval())
        if file_kind == "save_pretrained":
            from safetensors.torch import load_file

            model.load_state_dict(load_file(path / "model.safetensors"))
        else:
            model.load_state_dict(torch.load(path))
        libre.calibrate(model, self.create_calibration_inputs(), FALSE_ALARM_RATE, progress=False)
        return model.eval()

    def compute_results(self, model: nn.Module) -> dict[str, Any]:
        """Return the JSON values for the test inputs, except the calibration's.

        The expected results also have `threshold` and `calibration_scores`.
        """
        inputs = self.create_test_inputs()
        prediction = libre.predict(model, inputs)
        block_uncertainties = libre.uncertainty(model, per_tap=True)
        results = {
            "input_mean": inputs.double().mean((1, 2, 3)).tolist(),
            "score": prediction.score.tolist(),
            "uncertainty": prediction.uncertainty.tolist(),
            "block_uncertainty": {name: x.tolist() for name, x in block_uncertainties.items()},
            "p_value": prediction.p_value.tolist(),
            "flagged": prediction.flagged.tolist(),
            "output": summarize_output(prediction.output),
        }
        if self.host == "torch":
            # These depend on the random streams behind the mixers, masks and weight draws.
            candidates = libre.predict(model, inputs, candidates=True).candidates
            results["candidates"] = summarize_output(candidates)
        return results


def _create_images(count: int, seed: int, side: int) -> Tensor:
    """The expected results depend on these values, so they do not come from a test helper."""
    coarse = torch.rand(count, 3, 4, 4, generator=torch.Generator().manual_seed(seed))
    return (nn.functional.interpolate(coarse, side, mode="bilinear") * 255).round() / 255


def summarize_output(output: Any) -> dict[str, Any]:
    """Return the shape, the RMS of each row and evenly spaced values of the main output tensor."""
    output = getattr(output, "logits", output)
    tensor = (output if isinstance(output, Tensor) else output[0]).double()
    indices = torch.linspace(0, tensor.numel() - 1, _SUMMARY_VALUE_COUNT).long()
    return {
        "shape": list(tensor.shape),
        "row_rms": tensor.flatten(1).square().mean(1).sqrt().tolist(),
        "values": tensor.flatten()[indices].tolist(),
    }


def _build_convolution() -> nn.Module:
    return nn.Conv2d(8, 8, 3, padding=1)


def _build_residual_model() -> nn.Module:
    return tiny.Net(BasicBlock(8, 8))


def _build_sequential_block_model() -> nn.Module:
    return tiny.Net(nn.Sequential(_build_convolution(), nn.BatchNorm2d(8), nn.Dropout(0.5)))


def _build_multiple_blocks_model() -> nn.Module:
    return tiny.Net(BasicBlock(8, 8), after=_build_convolution())


def _build_leaf_model() -> nn.Module:
    return tiny.Net(_build_convolution())


def _build_convnext_model() -> nn.Module:
    """The block has its own child named `block`, which is also format 3's wrapper prefix."""
    return tiny.Net(CNBlock(8, 1.0, 0.5))


def _build_sequential_root_model() -> nn.Module:
    """The converted block's output is `[B, positions, channels]`."""
    return nn.Sequential(
        nn.Conv2d(3, 6, 4, 4),
        nn.Flatten(2),
        Permute([0, 2, 1]),
        nn.Linear(6, 8),
        nn.Tanh(),
        nn.Flatten(),
        nn.Linear(16 * 8, 5),
    )


def _build_transformers_resnet() -> nn.Module:
    import transformers

    config = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8, 8, 16], depths=[1, 1, 1], num_labels=5
    )
    return transformers.ResNetForImageClassification(config)


def _build_transformers_vit() -> nn.Module:
    import transformers

    config = transformers.ViTConfig(
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=3,
        num_attention_heads=2,
        image_size=16,
        patch_size=4,
        num_labels=5,
    )
    return transformers.ViTForImageClassification(config)


def _build_onnx_model() -> nn.Module:
    from libre_plug.adapters import insightface

    return insightface.from_onnx(ONNX_SOURCE_PATH)


def _attach_to_onnx_model(model: nn.Module, **options: Any) -> nn.Module:
    from libre_plug.adapters import insightface

    return insightface.attach(model, **options)


def _create_yolo_config(block_type: str, detect_arguments: list[str]) -> dict[str, Any]:
    """Return a model YAML with 8 channels throughout, and outputs at strides 8 and 16."""
    return {
        "nc": 2,
        "depth_multiple": 1.0,
        "width_multiple": 1.0,
        "backbone": [
            [-1, 1, "Conv", [8, 3, 2]],
            [-1, 1, "Conv", [8, 3, 2]],
            [-1, 1, block_type, [8]],
            [-1, 1, "Conv", [8, 3, 2]],
            [-1, 1, "Conv", [8, 3, 2]],
        ],
        "head": [
            [-1, 1, "nn.Upsample", [None, 2, "nearest"]],
            [[-1, 3], 1, "Concat", [1]],
            [-1, 1, block_type, [8]],
            [-1, 1, "Conv", [8, 3, 2]],
            [[7, 8], 1, "Detect", detect_arguments],
        ],
    }


def _build_ultralytics_model() -> nn.Module:
    from ultralytics.nn.tasks import DetectionModel

    # The default reg_max of 16 would make the Detect layer 64 channels wide.
    return DetectionModel(_create_yolo_config("C2f", ["nc"]) | {"reg_max": 4}, verbose=False)


def _build_yolov5_model() -> nn.Module:
    from models.yolo import DetectionModel

    anchors = [[16, 16, 32, 24], [48, 64, 96, 96]]
    return DetectionModel(_create_yolo_config("C3", ["nc", "anchors"]) | {"anchors": anchors})


# Name: (factory, selector).
_ARCHITECTURES = {
    "residual": (_build_residual_model, "block"),
    "sequential_block": (_build_sequential_block_model, "block"),
    "multiple_blocks": (_build_multiple_blocks_model, ["stem", "block", "after"]),
    "leaf": (_build_leaf_model, "block"),
    "convnext": (_build_convnext_model, "block"),
    "sequential_root": (_build_sequential_root_model, "3"),
}
_POSTERIOR_OPTIONS = {
    "shared": {"rank": 4},
    "full": {},
    "dropout": {"posterior": "dropout", "dropout": 0.3},
    "mean_field": {"posterior": "mean_field", "dataset_size": 100, "jitter": 0.1},
}


def _create_tiny_case(
    posterior: str,
    architecture: str,
    *,
    suffix: str = "",
    select_root: bool = False,
    convert_options: dict[str, Any] | None = None,
    **case_fields: Any,
) -> Case:
    build_model, selector = _ARCHITECTURES[architecture]
    options = _POSTERIOR_OPTIONS[posterior] | (convert_options or {})

    def convert_model(model: nn.Module) -> nn.Module:
        layer_selector = model if select_root else selector
        # A nonzero seed makes each block's random stream depend on the block count.
        return libre.convert(
            model, layer_selector, 3, pixel_scale=_IDENTITY_SCALE, seed=7, **options
        )

    return Case(f"{posterior}_{architecture}{suffix}", build_model, convert_model, **case_fields)


def _create_cases() -> list[Case]:
    cases = [
        _create_tiny_case(posterior, architecture)
        for posterior in _POSTERIOR_OPTIONS
        for architecture in _ARCHITECTURES
    ]
    cases += [
        _create_tiny_case("mean_field", "residual", suffix="_whole_model", select_root=True),
        _create_tiny_case("mean_field", "sequential_root", suffix="_whole_model", select_root=True),
        _create_tiny_case("full", "residual", suffix="_paper", convert_options={"recipe": "paper"}),
        _create_tiny_case(
            "shared", "residual", suffix="_float16", file_kinds=("pickle",), dtype=torch.float16
        ),
        _create_tiny_case("shared", "multiple_blocks", suffix="_ema", is_ema_copy=True),
        Case(
            "transformers_vit_default",
            _build_transformers_vit,
            classifier.attach,
            host="transformers",
            pixel_scale=_SYMMETRIC_SCALE,
        ),
    ]
    letterbox = libre.Preprocessing(_YOLO_IMAGE_SIZE, _YOLO_IMAGE_SIZE, letterbox=32)
    for recipe, options in {"default": {}, "paper": {"recipe": "paper", "C": 2}}.items():
        cases += [
            Case(
                f"transformers_resnet_{recipe}",
                _build_transformers_resnet,
                partial(classifier.attach, **options),
                host="transformers",
                image_size=32,
                pixel_scale=libre.PixelScale((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
                file_kinds=("safetensors", "state_dict", "pickle", "save_pretrained"),
            ),
            Case(
                f"onnx_{recipe}",
                _build_onnx_model,
                partial(_attach_to_onnx_model, **options),
                host="onnx",
                image_size=112,
                pixel_scale=_SYMMETRIC_SCALE,
            ),
        ]
        cases += [
            Case(
                f"{host}_{recipe}",
                build_model,
                partial(yolov5.attach, preprocessing=letterbox, **options),
                host=host,
                image_size=_YOLO_IMAGE_SIZE,
            )
            for host, build_model in [
                ("ultralytics", _build_ultralytics_model),
                ("yolov5", _build_yolov5_model),
            ]
        ]
    return cases


CASES = {case.name: case for case in _create_cases()}
