"""The checks that each of two gloo ranks runs. `test_distributed.py` starts it with torchrun."""

import copy
import itertools

import pytest
import tiny
import torch
from torch import distributed
from torch.distributed.fsdp import fully_shard
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

import libre_plug as libre

DDP_OPTIONS = [{}, {"static_graph": True}, {"find_unused_parameters": True}]
CONVERSION_OPTIONS = [
    {},
    {"recipe": "paper"},
    {"rank": 4},
    {"posterior": "mean_field", "dataset_size": 50},
]


def compute_gradients(model, rank, step):
    model.zero_grad()
    logits = model(tiny.create_images(2, seed=10 * step + rank))
    (cross_entropy(logits, torch.tensor([0, 1])) + libre.penalty(model)).backward()
    return [p.grad for p in model.parameters()]


def create_distributed_loader(images):
    return DataLoader(images, 2, sampler=DistributedSampler(images))


def assert_equal_on_all_ranks(value):
    distributed.all_gather_object(values := [None, None], value)
    torch.testing.assert_close(*values, rtol=0, atol=0)


def check_gradients_are_averaged(rank):
    """With a batch of 2 and 20 candidates, so that most are unused."""
    for options, ddp_options in itertools.product(CONVERSION_OPTIONS, DDP_OPTIONS):
        model, *references = (
            tiny.create_converted_model("skip", C=20, jitter=0.1, **options).train()
            for _ in range(3)
        )
        for network in model, *references:
            network.stem.eval()  # DDP broadcasts rank 0's statistics, and the reference cannot.
        wrapped = DistributedDataParallel(model, **ddp_options)
        for step in range(3):
            by_rank = [
                compute_gradients(reference, i, step) for i, reference in enumerate(references)
            ]
            expected = [(a + b) / 2 for a, b in zip(*by_rank, strict=True)]
            torch.testing.assert_close(compute_gradients(wrapped, rank, step), expected)


def check_ranks_share_one_model_and_the_single_process_threshold(rank):
    clean = tiny.create_images(39, seed=1)  # The sampler pads these to 40.
    for options, ddp_options in zip(CONVERSION_OPTIONS, itertools.cycle(DDP_OPTIONS)):
        wrapped = DistributedDataParallel(tiny.create_converted_model(**options), **ddp_options)
        libre.refine(wrapped, create_distributed_loader(tiny.create_images(16)), epochs=1)
        assert_equal_on_all_ranks(wrapped.state_dict())
        compute_gradients(
            wrapped.train(), rank, 0
        )  # The wrapper still works, and the ranks diverge.
        actual = libre.calibrate(wrapped, create_distributed_loader(clean))
        assert_equal_on_all_ranks((wrapped.state_dict(), actual.scores))
        expected = libre.calibrate(copy.deepcopy(wrapped.module), clean)
        assert actual.scores == pytest.approx(expected.scores, rel=1e-3, abs=1e-3)
        assert len(libre.calibrate(wrapped, clean).scores) == 39
        if "rank" in options:
            assert wrapped.module.block.libre_sample_count == 2 * 16  # With their mirror images.


def check_refine_uses_the_average_gradient(rank):
    batches = [[(tiny.create_images(4, seed=i), torch.arange(4))] for i in range(2)]
    wrapped, *references = (
        DistributedDataParallel(tiny.build_model()),
        tiny.build_model(),
        tiny.build_model(),
    )
    for model, data in zip([wrapped, *references], [batches[rank], *batches], strict=True):
        libre.refine(model, data, steps=1, optimizer="sgd", lr=0.5)
    expected = [(a + b) / 2 for a, b in zip(*(m.parameters() for m in references), strict=True)]
    torch.testing.assert_close(list(wrapped.parameters()), expected)


def check_errors_are_raised_on_every_rank(rank):
    wrapped = DistributedDataParallel(tiny.create_refined_model(rank=4))
    with pytest.raises(libre.InputError, match=r"On rank 1: .*NaN"):
        libre.calibrate(wrapped, tiny.create_images(20, 1) * (torch.nan if rank else 1))
    with pytest.raises(libre.InputError, match="different numbers of batches"):
        libre.refine(
            DistributedDataParallel(tiny.create_converted_model()),
            [tiny.create_images(2)] * (1 + rank),
            epochs=1,
        )
    if rank == 0:
        libre.calibrate(wrapped.module, tiny.create_images(20, 1))  # This runs no collective.


def check_fsdp_is_rejected(rank):
    model, x = fully_shard(tiny.create_calibrated_model(rank=4)), tiny.create_images(20)
    for call in (
        lambda: model.train()(x),
        lambda: libre.refine(model, x),
        lambda: libre.calibrate(model, x),
        lambda: libre.predict(model, x).flagged,
        lambda: libre.save(model, "never-written"),
        lambda: libre.convert(fully_shard(tiny.build_model()), "block"),
    ):
        with pytest.raises(libre.StateError, match="FSDP"):
            call()


if __name__ == "__main__":
    distributed.init_process_group("gloo")
    for check in (
        check_gradients_are_averaged,
        check_ranks_share_one_model_and_the_single_process_threshold,
        check_refine_uses_the_average_gradient,
        check_errors_are_raised_on_every_rank,
        check_fsdp_is_rejected,
    ):
        check(distributed.get_rank())
    distributed.barrier()
    print("All checks ran")
    distributed.destroy_process_group()
