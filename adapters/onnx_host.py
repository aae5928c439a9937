"""The host of face models that are imported from ONNX. It imports ONNX only to read a file."""

from pathlib import Path

import torch
from torch import nn

from libre_plug.adapters.classifier import list_class_ids
from libre_plug.adapters.iresnet import ONNX_ARCHITECTURE, SIDE, create_face_defaults
from libre_plug.conversion.config import ConversionConfig
from libre_plug.conversion.host import Host, HostCheckpoint, HostDefaults, ReadOptions
from libre_plug.utils.modules import eval_mode, move_to_model


class OnnxHost(Host):
    command_options = ()

    def matches(self, model: nn.Module) -> bool:
        return ("libre_plug", "OnnxModel") in list_class_ids(model)

    def get_defaults(self, model: nn.Module) -> HostDefaults:
        """Select, at each size of feature map, the last residual block or else the last stage."""
        x = move_to_model(torch.zeros(2, 3, SIDE, SIDE), model)
        last_by_size: dict[int, tuple[bool, int]] = {}
        with eval_mode(model), torch.no_grad():
            for i, stage in enumerate(model.get_submodule("stages").children()):
                if (x := stage(x)).ndim == 4 and 1 < (size := x.shape[2]) < SIDE:
                    is_residual = sum(isinstance(m, nn.Conv2d) for m in stage.modules()) > 1
                    last_by_size[size] = max(last_by_size.get(size, (False, 0)), (is_residual, i))
        stage_ends = [f"stages.{i}" for _, i in last_by_size.values()]
        return create_face_defaults(stage_ends, architecture=ONNX_ARCHITECTURE)

    def matches_source(self, source: str) -> bool:
        return Path(source).suffix.lower() == ".onnx"

    def read_checkpoint(self, source: str, options: ReadOptions) -> HostCheckpoint:
        from libre_plug.adapters import insightface

        return HostCheckpoint(insightface.from_onnx(source))

    def load_model(self, path: Path, config: ConversionConfig) -> nn.Module | None:
        if config.architecture != ONNX_ARCHITECTURE:
            return None
        from libre_plug.adapters import insightface

        return insightface.load(path)
