"""One test for each use of a private torch API, so that a change in torch is located at once."""

import copy
import inspect
import re
from collections import OrderedDict
from functools import partial
from pathlib import Path
from types import MethodType

import pytest
import tiny
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from libre_plug.utils import torch_internals
from libre_plug.utils.hashing import compute_digest


def test_every_public_name_is_tested():
    definitions = re.findall(
        r"^(?:def (\w+)|(\w[\w, ]*) =)", inspect.getsource(torch_internals), re.MULTILINE
    )
    names = {*torch_internals.__all__, *re.findall(r"\b[a-z]\w+", str(definitions))} - {"type"}
    tested = set(re.findall(r"torch_internals\.(\w+)", Path(__file__).read_text()))
    assert names - tested == set()


def test_batch_norm_is_the_base_of_all_batch_norms():
    for norm_type in nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm:
        assert issubclass(norm_type, torch_internals.BatchNorm)
    assert not issubclass(nn.InstanceNorm2d, torch_internals.BatchNorm)


def test_get_forward_hook_tables_follows_later_changes():
    module = nn.Identity()
    tables = torch_internals.get_forward_hook_tables([module])
    handles = module.register_forward_pre_hook(print), module.register_forward_hook(print)
    assert [list(table) for table in tables] == [[handle.id] for handle in handles]
    for handle in handles:
        handle.remove()
    assert not any(tables)


def test_tree_leaves():
    tree = (1, [2, {"a": 3, "b": OrderedDict(c="four")}])
    assert torch_internals.tree_leaves(tree) == [1, 2, 3, "four"]


def test_tree_map_only():
    tree = (1, ["text", {"a": 2}])
    assert torch_internals.tree_map_only(int, lambda x: -x, tree) == (-1, ["text", {"a": -2}])


def test_disable_compilation():
    def add_flag(x):
        return x + torch.compiler.is_compiling()

    disabled = torch_internals.disable_compilation(add_flag)
    compiled = torch.compile(lambda x: (add_flag(x), disabled(x)), backend="eager")
    assert [x.item() for x in compiled(torch.zeros(()))] == [1, 0]


def test_foreach_add_in_place():
    vector = torch.zeros(3)
    torch_internals.foreach_add_(list(vector.split([1, 2])), [1.0, 2.0])
    assert vector.tolist() == [1, 2, 2]


def test_foreach_multiply_in_place():
    vector = torch.full((3,), 2.0)
    factors = torch.tensor([1.0, 2.0, 3.0]).split([1, 2])
    torch_internals.foreach_multiply_(list(vector.split([1, 2])), factors)
    assert vector.tolist() == [2, 4, 6]


def test_foreach_subtract():
    tensors = [torch.ones(1), torch.zeros(2)]
    assert torch.cat(torch_internals.foreach_subtract(tensors, 2)).tolist() == [-1, -2, -2]
    assert torch.cat(tensors).tolist() == [1, 0, 0]


def test_foreach_multiply():
    tensors = [torch.ones(1), torch.full((2,), 2.0)]
    assert torch.cat(torch_internals.foreach_multiply(tensors, 3)).tolist() == [3, 6, 6]
    assert torch.cat(tensors).tolist() == [1, 2, 2]


def test_list_modules():
    model = tiny.build_model("several")
    model.alias = model.stem
    model.register_module("absent", None)
    assert torch_internals.list_modules(model) == list(model.modules())


def test_get_member_views():
    module = nn.Module()
    views = torch_internals.get_member_views([module])
    module.weight, module.mean = nn.Parameter(torch.ones(1)), nn.Buffer(torch.ones(1))
    module.child = nn.ReLU()
    actual = [id(member) for view in views for member in view]
    assert actual == [id(module.weight), id(module.mean), id(module.child)]


def test_get_versions():
    tensors = [torch.zeros(2), torch.zeros(2)]
    before = torch_internals.get_versions(tensors)
    tensors[1][0] = 1
    assert torch_internals.get_versions(tensors) == [before[0], before[1] + 1]


@pytest.mark.parametrize(
    ("kind", "with_kwargs", "trigger"),
    [
        ("forward_pre", False, lambda module: module(torch.ones(1))),
        ("forward_pre", True, lambda module: module(input=torch.ones(1))),
        ("forward", False, lambda module: module(torch.ones(1))),
        ("state_dict_pre", False, lambda module: module.state_dict()),
    ],
)
def test_add_persistent_hook(kind, with_kwargs, trigger):
    module, calls = nn.Identity(), []
    for _ in range(2):
        torch_internals.add_persistent_hook(
            module, kind, lambda *args: calls.append(args), with_kwargs=with_kwargs
        )
    trigger(module)
    assert [call[0] for call in calls] == [module, module]
    assert len(calls[0]) == (2 if kind == "forward_pre" and not with_kwargs else 3)


def test_add_persistent_hook_for_loading():
    def add_zero_bias(state, prefix, *_):
        state[f"{prefix}bias"] = torch.zeros(1)

    model = nn.Sequential(nn.Linear(1, 1))
    torch_internals.add_persistent_hook(model[0], "load_state_dict_pre", add_zero_bias)
    model.load_state_dict({"0.weight": torch.ones(1, 1)})
    assert model[0].bias.item() == 0


def test_remove_instrumentation():
    model, calls = nn.Sequential(nn.Linear(1, 1)), []
    layer, attributes = model[0], set(vars(model[0]))
    layer.register_forward_hook(lambda *_: calls.append("user"))
    torch_internals.add_persistent_hook(layer, "forward_pre", lambda *_: 1 / 0, with_kwargs=True)
    layer.register_forward_hook(partial(compute_digest))  # Any function from the package.
    layer.register_load_state_dict_pre_hook(compute_digest)
    torch_internals.pin_buffer_dtypes(layer, [])
    torch_internals.remove_instrumentation(model)
    assert model(torch.ones(1)).shape == (1,)
    assert calls == ["user"]
    assert set(vars(layer)) == attributes
    assert [key for key, x in vars(layer).items() if "_hooks" in key and x] == ["_forward_hooks"]


def test_pin_buffer_dtypes():
    model = nn.Sequential(nn.BatchNorm1d(1))
    model[0].running_mean.fill_(1 + 2**-20)
    torch_internals.pin_buffer_dtypes(model[0], ["running_mean"])
    for clone in copy.deepcopy(model), tiny.copy_by_pickle(model):
        assert clone.half()[0].running_mean.item() == 1 + 2**-20
        assert clone[0].running_var.dtype == torch.float16
        assert clone.to("meta", torch.float64)[0].running_mean.dtype == torch.float32
        assert clone[0].running_mean.is_meta
    assert model[0].running_var.dtype == torch.float32


def test_apply_keeping_dtypes():
    norm = nn.BatchNorm1d(1)
    assert torch_internals.apply_keeping_dtypes(norm, ["running_var"], torch.Tensor.double) is norm
    assert (norm.running_var.dtype, norm.running_mean.dtype) == (torch.float32, torch.float64)


def test_substitute_parameters():
    model, x = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)), torch.randn(4, 2)
    model[0].forward = MethodType(nn.Linear.forward, model[0])
    original, replacement = model[0].weight, torch.randn(2, 2, requires_grad=True)
    expected = torch.func.functional_call(copy.deepcopy(model), {"0.weight": replacement}, x)
    actual = torch_internals.substitute_parameters(model, {id(original): replacement})(x)
    assert torch.equal(actual, expected)
    assert model[0].weight is original
    assert model[1].num_batches_tracked == 1


def test_get_parameter():
    model = tiny.build_model()
    for path, parameter in model.named_parameters():
        assert torch_internals.get_parameter(model, path) is parameter


def test_get_outermost_call_token():
    model, tokens = nn.Sequential(nn.Identity(), nn.Identity()), []
    for layer in model:
        layer.register_forward_hook(
            lambda *_: tokens.append(torch_internals.get_outermost_call_token())
        )
    for _ in range(2):
        model(torch.ones(1))
    assert tokens[0] is tokens[1] is not tokens[2] is tokens[3]
    outside = [torch_internals.get_outermost_call_token() for _ in range(2)]
    assert outside[0] is not outside[1]


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_is_in_backward_pass(use_reentrant):
    results = []

    def run_layer(x):
        results.append(torch_internals.is_in_backward_pass())
        return x.sin()

    checkpoint(
        run_layer, torch.ones((), requires_grad=True), use_reentrant=use_reentrant
    ).backward()
    assert results == [False, True]


def test_is_data_parallel_replica():
    module = nn.Linear(1, 1)
    assert torch_internals.is_data_parallel_replica(module._replicate_for_data_parallel())
    assert not torch_internals.is_data_parallel_replica(module)


def test_is_sharded():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.testing._internal.distributed.fake_pg import FakeStore

    model = nn.Sequential(nn.Linear(2, 2))
    assert not any(map(torch_internals.is_sharded, model.modules()))
    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    try:
        fully_shard(model, mesh=init_device_mesh("cpu", (1,)))
    finally:
        torch.distributed.destroy_process_group()
    assert all(map(torch_internals.is_sharded, model.modules()))
