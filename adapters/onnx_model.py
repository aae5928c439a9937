"""An ONNX graph as a torch model whose residual blocks are modules, converted by onnx2torch."""

import copy
import math
from collections.abc import Iterator
from itertools import pairwise
from typing import Self

import onnx
import onnx2torch
import torch
from google.protobuf.message import DecodeError
from onnx import GraphProto, ModelProto, numpy_helper
from onnx.utils import Extractor
from torch import Tensor, nn

from libre_plug.data.pixels import PixelScale
from libre_plug.errors import CheckpointError

# The newest operator set that onnx2torch covers. Later ones mostly add dtypes.
_MAX_OPSET = 15


class OnnxModel(nn.Module):
    """A sequence of `stages`, split wherever a single tensor is live. Pickles name this class.

    Attributes:
        graph: The serialised graph without its weights, so that a checkpoint can rebuild the model.
        pixel_scale: That of its input. The caller sets it.
    """

    graph: Tensor
    pixel_scale: PixelScale

    def __init__(self, proto: ModelProto) -> None:
        super().__init__()
        proto = _rename_values(proto)
        structure = copy.deepcopy(proto)
        for weight in _iterate_weights(structure.graph):
            weight.CopyFrom(onnx.TensorProto(name=weight.name, dims=weight.dims, data_type=1))
        data = bytearray(structure.SerializeToString())
        self.register_buffer("graph", torch.frombuffer(data, dtype=torch.uint8).clone())
        extractor = Extractor(onnx.shape_inference.infer_shapes(proto))
        parts = (extractor.extract_model([a], [b]) for a, b in pairwise(_find_cuts(proto.graph)))
        with torch.random.fork_rng(devices=[]):  # Constructing a layer draws initial weights.
            # Wrapped in plain modules, since a copy of a GraphModule drops hooks and attributes.
            stages = [nn.Sequential(onnx2torch.convert(part)) for part in parts]
        self.stages = nn.Sequential(*stages)
        self.eval()

    def forward(self, x: Tensor) -> Tensor:
        return self.stages(x)

    @classmethod
    def from_exported_graph(cls, proto: ModelProto) -> Self:
        """Fold the constants, and free the batch size, of a graph as exporters write it."""
        from onnxscript import optimizer

        proto = copy.deepcopy(proto)
        graph = proto.graph
        constants = {weight.name for weight in graph.initializer}
        inputs = [value for value in graph.input if value.name not in constants]
        del graph.input[:]
        graph.input.extend(inputs)
        graph.input[0].type.tensor_type.shape.dim[0].dim_value = 1
        proto.ir_version = max(proto.ir_version, 4)
        proto = optimizer.optimize(proto)
        constant_values = {weight.name: weight for weight in proto.graph.initializer}
        for node in proto.graph.node:
            if len(node.input) == 2 and node.input[1] in constant_values:
                _rewrite_constant_input(node, constant_values[node.input[1]])
        for opset in proto.opset_import:
            opset.version = min(opset.version, _MAX_OPSET)
        return cls(proto)

    @classmethod
    def from_graph_buffer(cls, graph: Tensor, max_weight_count: int) -> Self:
        """Build the model that a `graph` buffer describes, with zeros as its weights."""
        try:
            proto = ModelProto.FromString(graph.numpy().tobytes())
            weights = list(_iterate_weights(proto.graph))
            if sum(abs(math.prod(weight.dims)) for weight in weights) > max_weight_count:
                raise ValueError("it has more weights than the file")
            for weight in weights:
                weight.raw_data = bytes(4 * math.prod(weight.dims))
            return cls(proto)
        except (DecodeError, LookupError, NotImplementedError, RuntimeError, ValueError) as error:
            raise CheckpointError(
                f"The checkpoint's graph is damaged ({error}). Copy the file again."
            ) from error


def _rewrite_constant_input(node: onnx.NodeProto, constant: onnx.TensorProto) -> None:
    """Free a reshape's batch size, and move a reduction's axes to where `_MAX_OPSET` has them."""
    if node.op_type == "Reshape" and len(sizes := numpy_helper.to_array(constant).copy()):
        if len(sizes) == 2 and sizes[0] <= 1:
            node.CopyFrom(onnx.helper.make_node("Flatten", node.input[:1], node.output))
        elif sizes[0] == 1:
            sizes[0] = 0 if -1 in sizes else -1  # 0 copies the input's size.
            constant.CopyFrom(numpy_helper.from_array(sizes, constant.name))
        _remove_attribute(node, "allowzero")
    elif node.op_type.startswith("Reduce") and node.op_type != "ReduceSum":
        _remove_attribute(node, "noop_with_empty_axes")
        axes = numpy_helper.to_array(constant).tolist()
        node.attribute.append(onnx.helper.make_attribute("axes", axes))
        del node.input[1]


def _remove_attribute(node: onnx.NodeProto, name: str) -> None:
    for attribute in [x for x in node.attribute if x.name == name]:
        node.attribute.remove(attribute)


def _iterate_weights(graph: GraphProto) -> Iterator[onnx.TensorProto]:
    """Skip the small constants that configure an operator, such as the bounds of a clip."""
    return (x for x in graph.initializer if x.data_type == 1 and math.prod(x.dims) > 8)


def _rename_values(proto: ModelProto) -> ModelProto:
    """Copy only the computation, with safe names: they appear in keys and in generated code."""
    names = {"": ""}

    def rename_value(name: str) -> str:
        return names.setdefault(name, f"v{len(names)}")

    source, graph = proto.graph, GraphProto(name="model")
    for i, node in enumerate(source.node):
        new_node = graph.node.add(name=f"n{i}", op_type=node.op_type, domain=node.domain)
        new_node.input.extend(map(rename_value, node.input))
        new_node.output.extend(map(rename_value, node.output))
        new_node.attribute.extend(node.attribute)
    for weight in source.initializer:
        if onnx.external_data_helper.uses_external_data(weight):
            raise ValueError("it keeps weights in another file")
        graph.initializer.append(weight)
        graph.initializer[-1].name = rename_value(weight.name)
    graph.input.add(name=rename_value(source.input[0].name), type=source.input[0].type)
    graph.output.add(name=rename_value(source.output[0].name), type=source.output[0].type)
    return ModelProto(ir_version=proto.ir_version, opset_import=proto.opset_import, graph=graph)


def _find_cuts(graph: GraphProto) -> Iterator[str]:
    """Yield the values that every path from the input to the output passes through."""
    last_use = {name: i for i, node in enumerate(graph.node) for name in node.input}
    last_use[graph.output[0].name] = len(graph.node)
    live = {graph.input[0].name}
    yield from live
    for i, node in enumerate(graph.node):
        live = {name for name in {*live, *node.output} if last_use.get(name, 0) > i}
        if len(live) == 1 and live <= set(node.output):
            yield from live
