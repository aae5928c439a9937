import socket
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
import torch
from torch import nn

import libre_plug as libre


def test_two_ranks_under_torchrun(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    options = "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"
    job = Path(tiny.__file__).with_name("distributed_job.py")
    command = [sys.executable, "-m", "torch.distributed.run", *options, job]
    process = subprocess.run(command, capture_output=True, text=True, timeout=400, check=False)
    assert (process.returncode, process.stdout.count("All checks ran")) == (0, 2), process.stderr


@pytest.mark.parametrize(
    "options", [{}, {"recipe": "paper"}, {"rank": 4}, {"posterior": "mean_field", "kl_weight": 1}]
)
def test_sync_batch_norm_changes_nothing_in_one_process(options):
    plain, synced = (tiny.create_converted_model(**options).train() for _ in range(2))
    nn.SyncBatchNorm.convert_sync_batchnorm(synced)
    assert isinstance(synced.stem[1], nn.SyncBatchNorm)
    for model in plain, synced:
        tiny.run_training_step(model, torch.optim.SGD(model.parameters(), 0.1))
    torch.testing.assert_close(synced.state_dict(), plain.state_dict())


def test_data_parallel_replica_is_rejected():
    replica = tiny.create_converted_model()._replicate_for_data_parallel()
    with pytest.raises(libre.StateError, match="DataParallel"):
        replica(tiny.create_images(2))
