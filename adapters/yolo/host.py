"""The host of both classic YOLOv5 and ultralytics detectors."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from libre_plug.adapters.yolo import checkpoint as checkpoint_files
from libre_plug.adapters.yolo import data as data_files
from libre_plug.adapters.yolo import structure
from libre_plug.adapters.yolo.hooks import YoloHooks
from libre_plug.conversion.config import ConversionConfig, Recipe
from libre_plug.conversion.host import DetectorHost, HostCheckpoint, HostDefaults, ReadOptions
from libre_plug.data.anchors import AnchorPredictions
from libre_plug.data.images import LETTERBOX_FILL
from libre_plug.data.pixels import PixelScale
from libre_plug.data.regions import Region
from libre_plug.errors import ConversionError, InputError
from libre_plug.inference.loader import get_preprocessing
from libre_plug.utils.torch_internals import add_persistent_hook, tree_leaves

PAPER = Recipe("paper", alpha=0.02, noise=(16 / 255, 32 / 255))
_CLASSIC_NMS_IOU = 0.45  # The default of its detect.py.


class YoloHost(DetectorHost):
    """Also matches a wrapper around a YOLO model, such as `ultralytics.YOLO`."""

    checkpoint_suffix = ".pt"
    command_options = "--imgsz", "--repo"
    get_stride = staticmethod(structure.get_stride)
    write_checkpoint = staticmethod(checkpoint_files.write_checkpoint)

    def matches(self, model: nn.Module) -> bool:
        return bool(structure.find_networks(model))

    def get_network(self, model: nn.Module) -> nn.Module:
        networks = structure.find_networks(model) if isinstance(model, nn.Module) else []
        if len(networks) != 1:
            raise ConversionError(
                f"This {type(model).__name__} holds {len(networks)} YOLO models. Pass one model "
                "that classic YOLOv5 or ultralytics built from a .pt or .yaml file."
            )
        return networks[0]

    def unwrap_pipeline(self, model: nn.Module) -> nn.Module:
        is_pipeline = structure.is_ultralytics_instance(model, "ultralytics.engine.model")
        return self.get_network(model) if is_pipeline else model

    def get_defaults(self, model: nn.Module) -> HostDefaults:
        head_inputs = structure.find_head_inputs(model)
        layers = [*structure.find_early_blocks(model), *head_inputs]
        return HostDefaults(layers, head_inputs, PAPER, {"pixel_scale": PixelScale()})

    def check_model(self, model: nn.Module) -> None:
        if name := next(name for name, m in model.named_modules() if structure.get_layers(m)):
            raise ConversionError(f"This model wraps a YOLO model. Pass that one, '{name}'.")
        if (head_type := type(structure.get_layers(model)[-1]).__name__) != "Detect":
            raise ConversionError(f"A YOLO model must have a Detect head, got a {head_type} head.")

    def check_posterior(self, posterior: str) -> None:
        if posterior == "mean_field":
            raise ConversionError("YOLO's fuse() would drop a mean field. Use another posterior.")

    def install_hooks(self, model: nn.Module, begin_forward: object) -> None:
        hooks = YoloHooks(model)
        add_persistent_hook(model, "forward_pre", hooks.open_call)
        add_persistent_hook(model, "forward", hooks.close_call, always_call=True)
        add_persistent_hook(structure.get_layers(model)[0], "forward_pre", hooks.enter_first_layer)

    def get_valid_region(self, inputs: Tensor) -> Region:
        return Region.from_border_value(inputs, LETTERBOX_FILL / 255)

    def get_calibration_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        """Only the long side counts, since the short one depends on the aspect ratio."""
        return shape[0], max(shape[1:]), max(shape[1:])

    def get_loss_scale(self, batch: Tensor) -> int:
        return len(batch)

    def count_early_blocks(self, model: nn.Module, names: Sequence[str]) -> int:
        return max(1, len(set(names) - set(structure.find_head_inputs(model))))

    def prepare_for_gradients(self, model: nn.Module) -> None:
        """Drop the grids that Detect cached under `inference_mode`, which autograd rejects."""
        head = structure.get_head(model)
        if hasattr(head, "grid"):
            head.grid = [torch.empty(0) if grid.is_inference() else grid for grid in head.grid]
        elif head.anchors.is_inference():
            head.shape = None

    def prepare_for_export(self, model: nn.Module) -> None:
        head = structure.get_head(model)
        head.export = head.dynamic = True

    def decode_output(self, model: nn.Module, output: Any) -> AnchorPredictions:
        from torchvision.ops import box_convert

        head, (decoded, raw) = structure.get_head(model), output
        if isinstance(raw, list):
            logits = torch.cat([scale.flatten(1, 3) for scale in raw], 1).float()
            boxes = box_convert(decoded[..., :4].float(), "cxcywh", "xyxy")
            return AnchorPredictions(boxes, logits[..., 5:], logits[..., 4], _CLASSIC_NMS_IOU)
        from ultralytics import utils

        raw = raw.get("one2one" if head.end2end else "one2many", raw)
        # An end-to-end head has already kept only its best boxes, and returns corners.
        boxes = (head._inference(raw) if head.end2end else decoded)[:, :4].mT.float()
        boxes = boxes if head.end2end else box_convert(boxes, "cxcywh", "xyxy")
        # 8.4.190, which classic YOLOv5 trains with, states its default in the configuration.
        iou = utils.DEFAULT_CFG.iou or utils.PREDICT_IOU
        return AnchorPredictions(boxes, raw["scores"].mT.float(), None, iou)

    def get_raw_output(self, output: Any) -> Tensor:
        raw = output[1] if isinstance(output, tuple) else output
        # ultralytics lists the head's input features, `[B, d, H, W]`, beside its raw outputs.
        return torch.cat([x.flatten(1) for x in tree_leaves(raw) if x.ndim != 4], 1).float()

    def get_class_names(self, model: nn.Module) -> list[str]:
        names = getattr(self.get_network(model), "names", ())
        return [str(names[i] if i < len(names) else i) for i in range(structure.get_head(model).nc)]

    def record_attributes(self, model: nn.Module, config: ConversionConfig) -> ConversionConfig:
        names = self.get_class_names(model)
        is_unnamed = names == list(map(str, range(len(names))))
        return config if is_unnamed else replace(config, classes=tuple(names))

    def restore_attributes(self, model: nn.Module, config: ConversionConfig) -> None:
        if config.classes:
            vars(model)["names"] = dict(enumerate(config.classes))

    def matches_source(self, source: str) -> bool:
        return Path(source).suffix.lower() == self.checkpoint_suffix

    def read_checkpoint(self, source: str, options: ReadOptions) -> HostCheckpoint:
        checkpoint = checkpoint_files.read_checkpoint(source, options.repo)
        self.check_model(structure.select_memory_format(checkpoint.model))
        if (count := structure.get_channel_count(checkpoint.model)) not in (1, 3):
            raise InputError(f"{source} takes {count} channels, not 1 or 3. Use it from Python.")
        checkpoint_files.set_image_size(checkpoint, options.image_size)
        return checkpoint

    def create_inference_model(self, model: Any) -> nn.Module:
        """Return a fused copy, which cannot be trained or saved in the hosts' formats."""
        model = copy.deepcopy(model).to(memory_format=torch.contiguous_format)
        return structure.select_memory_format(model.fuse())

    def list_data_files(self, data: Path, splits: Sequence[str], repo: Path | None) -> list[Path]:
        is_yaml = data.suffix.lower() in (".yaml", ".yml") and not data.is_dir()
        return data_files.list_split_files(data, *splits, repo=repo) if is_yaml else []

    def create_label_reader(self, model: nn.Module, files: Sequence[Path]) -> partial | None:
        has_labels = any(data_files.get_label_path(file).exists() for file in files)
        side = get_preprocessing(model).size
        return partial(data_files.read_objects, side=side) if has_labels else None
