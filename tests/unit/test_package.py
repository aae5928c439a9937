import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_importing_changes_nothing_and_imports_no_host():
    script = """
import random, sys, numpy, torch
def get_state():
    streams = torch.get_rng_state().tolist(), numpy.random.get_state()[1].tolist()
    return streams, random.getstate(), torch.get_num_threads(), torch.is_grad_enabled()
before = get_state()
from libre_plug.adapters import classifier, yolov5
assert get_state() == before
hosts = {"adapters", "timm", "torchvision", "sklearn", "torch._dynamo"}
print(sorted((hosts | {"ultralytics", "cv2"}) & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True) == "[]\n"
