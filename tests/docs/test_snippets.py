"""The manual's snippets, run in order on small models and files."""

import re
import shlex
import shutil
from functools import partial, partialmethod
from pathlib import Path

import lightning
import onnxruntime
import pytest
import tiny
import torch
import torchvision
import transformers
from commands import invoke_cli
from manual import PAGES, read_snippets
from PIL import Image
from shared_data import get_shared_path
from tiny_faces import Backbone, build_backbone, create_faces, export_model, write_faces
from torchvision.transforms.functional import to_pil_image

import libre_plug as libre
from libre_plug.adapters import classifier

# Substitutions that shorten a command's run time. Nothing else in a snippet is changed.
SUBSTITUTIONS = {
    "resnet18.tv_in1k": "test_resnet --weights weights.pth",
    "--imgsz 640": "--imgsz 64",
    "--false-alarm-rate 0.01": "--false-alarm-rate 0.1",
    "libre-plug evaluate": "libre-plug evaluate --attacks fgsm --attacked 2 --clean 4 --no-cache",
}
# These have tests of their own, or need a checkout of classic YOLOv5.
SKIPPED_COMMANDS = re.compile(r"^make |^python examples/|libre-plug demo|--repo")


def run_page(page_name, namespace, preconditions):
    """`preconditions` maps the start of a snippet to a function for the variables it assumes."""
    for language, code in read_snippets(page_name):
        for start in [start for start in preconditions if code.startswith(start)]:
            namespace.update(preconditions[start]())
        if language == "python":
            exec(compile(code, page_name, "exec"), namespace)
        else:
            for line in code.splitlines():
                run_command(line)


def run_command(line):
    for original, replacement in SUBSTITUTIONS.items():
        line = line.replace(original, replacement)
    if not SKIPPED_COMMANDS.search(line):
        program, *arguments = shlex.split(line)
        assert (program, invoke_cli(*arguments)) == ("libre-plug", 0), line


def build_resnet():
    return torchvision.models.resnet18()


@pytest.fixture
def namespace(tmp_path, monkeypatch):
    """The variables and files that the snippets assume."""
    import timm

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    for seed, directory in enumerate(["photos", "incoming", "fresh-clean-photos", "test-photos"]):
        Path(directory).mkdir()
        for i, image in enumerate(tiny.create_images(35 if directory == "photos" else 9, seed)):
            to_pil_image(image).save(f"{directory}/{i}.png")
    shutil.copy("photos/0.png", "one-more.png")
    torch.save(timm.create_model("test_resnet").state_dict(), "weights.pth")
    reduced_options = {"attacks": ["fgsm"], "attacked": 2, "cache": False}
    for name, options in {"evaluate": reduced_options, "robustness": reduced_options}.items():
        monkeypatch.setattr(libre, name, partial(getattr(libre, name), **options))
    x, y = classifier.IMAGENET.to_input(tiny.create_images(40, side=32)), torch.arange(40) % 5
    return {
        **{module.__name__: module for module in (torch, torchvision, lightning, transformers)},
        **{"libre": libre, "classifier": classifier, "onnxruntime": onnxruntime},
        **{"model": build_resnet(), "criterion": torch.nn.CrossEntropyLoss()},
        **{"x": x[:16], "y": y[:16], "train_loader": [(x[:16], y[:16])]},
        **{"clean_loader": [x[16:36]], "test_loader": [(x[36:], y[36:])]},
    }


def create_calibrated_namespace(namespace):
    model = libre.refine(classifier.attach(build_resnet()), namespace["train_loader"])
    libre.calibrate(model, namespace["clean_loader"])
    return {"model": model}


def prepare_classifiers(namespace, request):
    return {"classifier.attach": lambda: {"model": build_resnet()}}


def prepare_evaluation(namespace, request):
    run_command("libre-plug refine resnet18.tv_in1k photos/ -o detector.safetensors")
    namespace |= create_calibrated_namespace(namespace)


def prepare_stacks(namespace, request):
    return {"libre.export_onnx": partial(create_calibrated_namespace, namespace)}


def prepare_bayesian(namespace, request):
    refine, monkeypatch = libre.refine, request.getfixturevalue("monkeypatch")
    monkeypatch.setattr(libre, "refine", lambda *args, **k: refine(*args, **k | {"steps": 1}))
    namespace.update(model=tiny.build_model(), other=tiny.build_model(), scale=classifier.IMAGENET)


def prepare_faces(namespace, request):
    from insightface.app import FaceAnalysis
    from insightface.data import get_image

    Path("pack").mkdir()
    shutil.copy(get_shared_path("weights/scrfd_500m_bnkps.onnx"), "pack")
    shutil.copy(export_model(plain := build_backbone(), "w600k_r50.onnx"), "pack")
    torch.save(plain.state_dict(), "model.pt")
    write_faces(Path("people"), 13, 3)
    write_faces(Path("lfw"), 3, 2, 1)
    app, img = FaceAnalysis("pack", providers=["CPUExecutionProvider"]), get_image("t1")
    app.prepare(-1, det_size=(640, 640))
    photos = [f"group{i}.jpg" for i in range(7)]  # Six faces each, with different pixels.
    for i, name in enumerate(photos):
        Image.fromarray(img[..., ::-1]).save(name, quality=95 - i)
    x = create_faces(36, 1)[0] * 2 - 1
    namespace.update(app=app, img=img, train_photos=photos[:3], clean_photos=photos[3:])
    namespace.update(backbone=Backbone(), x=x, train_loader=[x[:16]], clean_loader=[x[16:]])


def prepare_yolo(namespace, request):
    from ultralytics import YOLO

    yolov8n, coco, monkeypatch = map(request.getfixturevalue, ("yolov8n", "coco", "monkeypatch"))
    shutil.copy(yolov8n, "yolov8n.pt")
    lines = [f"train: {coco.parent}/images/train", f"val: {coco.parent}/images/val", "nc: 80"]
    Path("data.yaml").write_text("\n".join(lines))
    reduced_options = {
        "epochs": 1,
        "imgsz": 64,
        "plots": False,
        "project": Path.cwd() / "runs" / "detect",
    }
    monkeypatch.setattr(YOLO, "train", partialmethod(YOLO.train, workers=0, **reduced_options))
    x = tiny.create_images(36, side=64)
    namespace.update(model=YOLO("yolov8n.pt").model, im=x[:1])
    namespace.update(train_batches=[x[:16]], clean_batches=[x[16:]])


# By page, a function that adds its variables and files, and may return its preconditions.
PAGE_SETUPS = {
    "classifiers": prepare_classifiers,
    "evaluation": prepare_evaluation,
    "stacks": prepare_stacks,
    "bayesian": prepare_bayesian,
    "faces": prepare_faces,
    "yolo": prepare_yolo,
}


@pytest.mark.parametrize("page_name", [name for name in PAGES if read_snippets(name)])
def test_snippets_run(page_name, namespace, request):
    prepare = PAGE_SETUPS.get(page_name, lambda *_: None)
    run_page(page_name, namespace, prepare(namespace, request) or {})


def test_every_setup_is_for_a_page_with_snippets():
    assert all(map(read_snippets, PAGE_SETUPS))


def test_lightning_snippet_adds_the_penalty_and_fits_the_detector(namespace):
    (code,) = [code for _, code in read_snippets("stacks") if code.startswith("class Module")]
    exec(code, namespace)
    module, (x, y) = namespace["Module"](build_resnet()), namespace["train_loader"][0]
    task_loss = namespace["criterion"](module.network(x), y)
    assert not libre.summary(module.network).refined
    assert module.training_step((x, y), 0) > task_loss
    assert libre.summary(module.network).refined
