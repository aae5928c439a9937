"""Killed processes, memory limits and missing optional dependencies."""

import multiprocessing
import os
import signal
import subprocess
import sys
import time

import pytest
import tiny
import torch
from torch import nn

import libre_plug as libre

BATCHES = list(tiny.create_images(24).split(4))
needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork and SIGKILL")


def run_and_kill(run_child, is_ready, delay):
    """Call `run_child` in a child process, and kill it `delay` seconds after `is_ready()`."""
    child = multiprocessing.get_context("fork").Process(
        target=lambda: (torch.set_num_threads(1), run_child())
    )
    child.start()
    while child.is_alive() and not is_ready():
        time.sleep(0.001)
    time.sleep(delay)
    child.kill()
    child.join()
    return child.exitcode == -signal.SIGKILL


@needs_fork
def test_killed_save_leaves_a_complete_file(tmp_path):
    model, path = tiny.create_calibrated_model(rank=4), tmp_path / "detector"
    libre.save(model, path)
    original = path.read_bytes()

    def run_child():
        while True:
            libre.save(model, path)

    for i in range(12):
        modified_time = path.stat().st_mtime_ns
        assert run_and_kill(
            run_child, lambda previous=modified_time: path.stat().st_mtime_ns != previous, i * 3e-4
        )
        assert path.read_bytes() == original


def test_killed_refine_resumes_to_the_same_result(tmp_path):
    script = """
import sys, tiny, libre_plug as libre
data = tiny.create_images(24).split(4)
libre.refine(tiny.create_converted_model(), data, steps=60, resume=sys.argv[1], save_every=0)
"""
    command = sys.executable, "-c", script, tmp_path / "run"
    child = subprocess.Popen(command, cwd=os.path.dirname(tiny.__file__))
    while child.poll() is None and not (tmp_path / "run").exists():
        time.sleep(0.01)
    time.sleep(0.05)
    child.kill()
    child.wait()
    assert (tmp_path / "run").exists()
    resumed = libre.refine(
        tiny.create_converted_model(), BATCHES, steps=60, resume=tmp_path / "run"
    )
    uninterrupted = libre.refine(tiny.create_converted_model(), BATCHES, steps=60)
    torch.testing.assert_close(resumed.state_dict(), uninterrupted.state_dict())


@pytest.mark.parametrize(("C", "message"), [(10**9, "from 2 to 10,000"), (10_000, "GB are free")])
def test_candidate_count_beyond_the_limits_is_rejected(C, message):
    block = nn.Linear(4, 4)
    block.register_buffer("large", torch.zeros(1).expand(10**8))
    with pytest.raises(libre.ConversionError, match=message):
        libre.convert(nn.Sequential(block), "0", C)


@pytest.mark.parametrize(
    ("module", "code", "extra"),
    [
        ("onnxscript", "libre.export_onnx(None, 'never-modified_time', None)", "onnx"),
        ("insightface", "import libre_plug.adapters.insightface", "faces"),
        ("ultralytics", "import libre_plug.adapters.ultralytics", "yolo"),
    ],
)
def test_missing_extra_is_named(module, code, extra, monkeypatch):
    monkeypatch.delitem(sys.modules, f"libre_plug.adapters.{module}", raising=False)
    for name in {module, *(name for name in sys.modules if name.startswith(f"{module}."))}:
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(libre.LibreError, match=rf"libre-plug\[{extra}\]"):
        exec(code)
