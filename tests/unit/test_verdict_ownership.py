"""A caller gets the verdict on its own images, or a `StateError`."""

import asyncio
import copy
import time
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier, Event

import pytest
import tiny
import torch
from torch import nn
from torch.testing import assert_close

import libre_plug as libre
from libre_plug.conversion import ownership

BATCHES = [tiny.create_images(4, seed) for seed in range(2, 6)]


@pytest.fixture(params=tiny.POSTERIOR_OPTIONS)
def model(request):
    torch.compiler.reset()
    return tiny.create_calibrated_model("depthwise", **tiny.POSTERIOR_OPTIONS[request.param])


@pytest.fixture
def expected_scores(model):
    return [libre.predict(model, x).score for x in BATCHES]


@pytest.fixture
def _short_timeout(monkeypatch):
    monkeypatch.setattr(ownership, "_CLAIM_TIMEOUT_SECONDS", 0.01)


def run_tasks(handle_request):
    async def gather_results():
        return await asyncio.gather(*map(handle_request, BATCHES), return_exceptions=True)

    with torch.no_grad():
        return asyncio.run(gather_results())


def run_in_thread(function, *args):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *args).result()


@pytest.mark.parametrize("is_compiled", [False, True])
def test_interleaved_tasks_never_get_another_tasks_verdict(model, expected_scores, is_compiled):
    network = torch.compile(model, backend="eager") if is_compiled else model

    async def handle_request(x):
        network(x)
        await asyncio.sleep(0)
        return libre.verdict(network).score

    *overwritten, last = run_tasks(handle_request)
    assert all(isinstance(result, libre.StateError) for result in overwritten)
    if not (is_compiled and isinstance(last, libre.StateError)):
        assert_close(last, expected_scores[-1])


@pytest.mark.parametrize("is_compiled", [False, True])
def test_suspended_task_never_gets_a_verdict_that_another_task_has_read(model, is_compiled):
    network = torch.compile(model, backend="eager") if is_compiled else model

    async def handle_request(x):
        if x is not BATCHES[0]:
            return libre.predict(network, x).score
        network(x)
        await asyncio.sleep(0)
        return libre.verdict(network).score

    suspended, *others = run_tasks(handle_request)
    assert isinstance(suspended, libre.StateError)
    assert_close(others, [libre.predict(model, x).score for x in BATCHES[1:]])


@pytest.mark.parametrize("is_compiled", [False, True])
def test_tasks_that_do_not_suspend_get_their_verdicts(model, expected_scores, is_compiled):
    network = torch.compile(model, backend="eager") if is_compiled else model

    async def handle_request(x):
        await asyncio.sleep(0)
        network(x)
        return libre.verdict(network).score

    assert_close(run_tasks(handle_request), expected_scores)


@pytest.mark.usefixtures("_short_timeout")
@pytest.mark.parametrize("worker_has_predicted", [False, True])
@pytest.mark.parametrize("is_earlier_forward_read", [False, True])
def test_forward_in_another_thread_has_no_verdict_here(
    model, is_earlier_forward_read, worker_has_predicted
):
    with ThreadPoolExecutor(1) as pool:
        if worker_has_predicted:
            pool.submit(libre.predict, model, BATCHES[2]).result()
        model(BATCHES[0])
        if is_earlier_forward_read:
            libre.verdict(model)
        pool.submit(model, BATCHES[1]).result()
    for _ in range(2):
        with pytest.raises(libre.StateError, match="Another thread"):
            libre.verdict(model)


def test_forward_on_a_deep_copy_has_no_verdict_on_the_original(model, expected_scores):
    clone = copy.deepcopy(model)
    model(BATCHES[0])
    clone(BATCHES[1])
    with pytest.raises(libre.StateError, match="A copy of this model"):
        libre.verdict(model)
    assert_close(libre.verdict(clone).score, expected_scores[1])
    model(BATCHES[2])
    assert_close(libre.verdict(model).score, expected_scores[2])


class ChunkedWrapper(nn.Module):
    def __init__(self, model, prepare_chunk):
        super().__init__()
        self.model, self.prepare_chunk = model, prepare_chunk

    def forward(self, x):
        return torch.cat([self.model(self.prepare_chunk(chunk)) for chunk in x.split(2)])


@pytest.mark.parametrize("prepare_chunk", [lambda x: x, torch.clone], ids=["views", "copies"])
def test_module_that_runs_chunks_has_no_verdict(model, expected_scores, prepare_chunk):
    wrapper = ChunkedWrapper(model, prepare_chunk)
    for target in wrapper, model:
        wrapper(BATCHES[0])
        with pytest.raises(libre.StateError, match="several forward passes"):
            libre.verdict(target)
    with pytest.raises(libre.StateError, match="one forward pass"):
        libre.predict(wrapper, BATCHES[0])
    wrapper(BATCHES[1][:2])
    assert_close(libre.verdict(wrapper).score, expected_scores[1][:2], rtol=1e-4, atol=1e-4)


def test_function_that_runs_chunks_has_no_verdict(model):
    for chunk in BATCHES[0].split(3):
        model(chunk)
    with pytest.raises(libre.StateError, match="several forward passes"):
        libre.verdict(model)


def test_chunks_that_are_each_read_get_their_verdicts(model, expected_scores):
    by_verdict, chunks = [], BATCHES[0].split(3)
    for chunk in chunks:
        model(chunk)
        by_verdict.append(libre.verdict(model).score)
    for scores in by_verdict, [libre.predict(model, chunk).score for chunk in chunks]:
        assert_close(torch.cat(scores), expected_scores[0], rtol=1e-4, atol=1e-4)


def test_unread_forward_does_not_block_the_next_verdict(model, expected_scores):
    for x in BATCHES[0], BATCHES[1], BATCHES[1]:
        model(x)
    for _ in range(2):
        assert_close(libre.verdict(model).score, expected_scores[1])


def test_threads_that_each_call_forward_and_verdict_get_their_own(model, expected_scores):
    barrier = Barrier(len(BATCHES), timeout=20)

    def handle_request(x):
        barrier.wait()
        model(x)
        barrier.wait()
        return libre.verdict(model).score

    with ThreadPoolExecutor(len(BATCHES)) as pool:
        assert_close(list(pool.map(handle_request, BATCHES * 5)), expected_scores * 5)


def test_new_thread_for_each_request_gets_its_verdict(model, expected_scores):
    has_run = [Event() for _ in BATCHES]

    def handle_request(index):
        assert index == 0 or has_run[index - 1].wait(60)
        model(BATCHES[index])
        has_run[index].set()
        assert has_run[-1].wait(60)
        time.sleep(0.01 * index)  # The latest forward pass is the last to be read.
        return libre.verdict(model).score

    with ThreadPoolExecutor(len(BATCHES)) as pool:
        assert_close(list(pool.map(handle_request, range(len(BATCHES)))), expected_scores)


def test_complete_request_in_another_thread_does_not_block_the_verdict(model, expected_scores):
    def handle_request(x):
        model(x)
        return libre.verdict(model).score

    model(BATCHES[0])
    assert_close(run_in_thread(handle_request, BATCHES[1]), expected_scores[1])
    assert_close(libre.verdict(model).score, expected_scores[0])
