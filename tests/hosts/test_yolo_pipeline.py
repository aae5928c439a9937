"""`ultralytics.YOLO` around a converted model: its predictor, its sizes and its trainer."""

import copy

import cv2
import numpy as np
import pytest
import tiny
import tiny_yolo
import torch
from tiny_yolo import SIDE, to_bgr_array
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from ultralytics import YOLO

import libre_plug as libre
from libre_plug.adapters import yolov5
from libre_plug.adapters.ultralytics import LibreTrainer
from libre_plug.conversion.state import get_converted_model


@pytest.fixture(scope="module", autouse=True)
def _shorten_refinement():
    with tiny_yolo.shorten_refinement():
        yield


@pytest.fixture(scope="module")
def config_name(tmp_path_factory):
    return tiny_yolo.write_small_config(tmp_path_factory.mktemp("config"))


@pytest.fixture(scope="module")
def calibrated_yolo(config_name):
    torch.manual_seed(0)
    return tiny_yolo.create_calibrated_yolo(config_name)


@pytest.fixture
def host(calibrated_yolo):
    return copy.deepcopy(calibrated_yolo)


@pytest.fixture
def train_options(tmp_path):
    return {"project": tmp_path, "imgsz": SIDE, "epochs": 1, "batch": 20, "plots": False}


def create_array(side=SIDE, seed=2):
    return to_bgr_array(tiny.create_images(1, seed, side)[0])


def get_calibration(model):
    return get_converted_model(model).state.calibration


@pytest.mark.parametrize("select", [lambda x: x, lambda x: x.model], ids=["wrapper", "network"])
def test_predictor_follows_attach_refine_revert_and_load(select, host, config_name, tmp_path):
    yolo, x = tiny_yolo.build_yolo(config_name), tiny.create_images(1, 2, SIDE)
    libre.save(host, tmp_path / "d.safetensors")
    assert not hasattr(yolo.predict(x)[0], "score")
    libre.attach(select(yolo))
    assert yolo.predict(x)[0].uncertainty > 0
    for seed in 3, 4:
        libre.refine(select(yolo), tiny.create_images(16, seed, SIDE))
        expected = libre.predict(yolo, x).score.item()
        assert yolo.predict(x)[0].score == pytest.approx(expected, abs=1e-3)
    libre.revert(select(yolo))
    assert not hasattr(yolo.predict(x)[0], "score")
    libre.load(select(yolo), tmp_path / "d.safetensors")
    assert yolo.predict(x)[0].p_value == libre.predict(host, x).p_value.item()
    predictor = yolo.predictor
    yolo.predict(x)
    assert yolo.predictor is predictor


def test_compiled_predictor_gives_each_image_its_verdict(host, monkeypatch):
    graphs, stock_compile = [], torch.compile

    def record_graph(graph, example_inputs):
        graphs.append(graph)
        return graph.forward

    monkeypatch.setattr(torch, "compile", lambda x, **_: stock_compile(x, backend=record_graph))
    torch.compiler.reset()
    arrays = [create_array(seed=2), create_array(seed=3), create_array(seed=4)[:40]]
    expected = [host.predict(array)[0] for array in arrays]
    actual = [host.predict(array, compile=True)[0] for array in arrays]
    if not graphs:
        pytest.skip("ultralytics compiles only where a C++ compiler is installed")
    assert [r.score for r in actual] == pytest.approx([r.score for r in expected], abs=1e-4)
    assert [r.p_value for r in actual] == [r.p_value for r in expected]


def test_tiled_prediction_gives_boxes_and_no_verdict(host):
    array = np.tile(create_array(seed=2), (2, 2, 1))
    (result,) = host.predict(array, tile=True, conf=1e-6)
    assert len(result.boxes) > 0
    for name in "score", "flagged":
        with pytest.raises(libre.StateError, match="without tile="):
            getattr(result.cpu(), name)
    assert host.predict(array)[0].flagged in (False, True)


def test_predict_and_evaluate_accept_yolo_object(host):
    x = tiny.create_images(4, 2, SIDE)
    actual, expected = libre.predict(host, x), libre.predict(host.model, x)
    assert_close((actual.output[0], actual.p_value), (expected.output[0], expected.p_value))
    options = {"attacks": ["fgsm"], "budgets": [0.1], "baselines": [], "harmless": 0}
    reports = [libre.evaluate(model, x, cache=False, **options) for model in (host, host.model)]
    assert len({report.attacks[0].detectors["score"].auroc for report in reports}) == 1


def test_detector_loss_accepts_wrappers(host, tmp_path):
    x, objects = tiny.create_images(1, 2, SIDE), [torch.tensor([[8.0, 8, 40, 40, 1]])]

    def run_attack(model):
        return libre.attacks.attack("bim", libre.attacks.detector_loss(model, objects), x, eps=0.1)

    expected = run_attack(host.model)
    assert not expected.equal(x)
    assert run_attack(host).equal(expected)
    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        assert run_attack(DistributedDataParallel(host.model)).equal(expected)
    finally:
        torch.distributed.destroy_process_group()


def test_each_calibrated_size_applies_and_latest_is_default(host):
    libre.calibrate(host, tiny.create_images(19, 1, 320))
    for side in SIDE, 320:
        x = tiny.create_images(1, 2, side)
        (result,) = host.predict(to_bgr_array(x[0]), imgsz=side)
        assert result.p_value == libre.predict(host, x).p_value.item()
    assert host.predict(create_array(320))[0].p_value == result.p_value
    host.overrides["imgsz"] = SIDE
    host.predict(create_array(320))
    assert host.predictor.imgsz == [SIDE, SIDE]


@pytest.mark.parametrize("rect", [True, False])
def test_rectangular_size_counts_only_if_image_fills_long_side(host, rect):
    libre.calibrate(host, tiny.create_images(19, 1, 320))
    square, options = create_array(320), {"imgsz": (96, 320), "rect": rect}
    with pytest.raises(libre.StateError, match="96"):
        _ = host.predict(square, **options)[0].flagged
    expected = host.predict(square[:96], imgsz=320)[0].p_value
    assert host.predict(square[:96], **options)[0].p_value == expected


def test_rate_and_recipe_survive_resume(config_name, train_options, tmp_path):
    class CustomTrainer(LibreTrainer):
        recipe, C, false_alarm_rate = "paper", 2, 0.25

    def interrupt(trainer):
        raise KeyboardInterrupt

    yolo, options = YOLO(f"{config_name}.yaml"), train_options | {"epochs": 2, "nbs": 20}
    yolo.add_callback("on_model_save", interrupt)
    with pytest.raises(KeyboardInterrupt):
        yolo.train(CustomTrainer, data=tiny_yolo.write_dataset(tmp_path), **options)
    (resumed := YOLO(yolo.trainer.last)).train(resume=True)
    config = get_converted_model(resumed).config
    assert (config.recipe.name, config.posterior.C) == ("paper", 2)
    assert get_calibration(resumed).false_alarm_rate == 0.25
    assert YOLO(resumed.trainer.best).overrides["imgsz"] == SIDE


@pytest.mark.parametrize("start", ["yaml", "no_weights", "other_weights", "loaded_detector"])
def test_settings_of_attach_reach_trainer(start, host, config_name, train_options, tmp_path):
    def interrupt(trainer):
        raise KeyboardInterrupt

    tiny_yolo.build_yolo(config_name).save(weights := tmp_path / "plain.pt")
    yolo = YOLO(weights if start == "no_weights" else f"{config_name}.yaml")
    if start == "loaded_detector":
        libre.save(host, tmp_path / "d.safetensors")
        libre.load(yolo, tmp_path / "d.safetensors")
    else:
        yolov5.attach(yolo, recipe="paper", C=3, layers="model.3")
    options = {"no_weights": {"pretrained": False}, "other_weights": {"pretrained": str(weights)}}
    expected = get_converted_model(yolo).config
    yolo.add_callback("on_train_start", interrupt)
    with pytest.raises(KeyboardInterrupt):
        yolo.train(data=tiny_yolo.write_dataset(tmp_path), **train_options | options.get(start, {}))
    assert get_converted_model(model := yolo.trainer.model).config == expected
    if source := {"other_weights": YOLO(weights), "loaded_detector": host}.get(start):
        assert tiny.is_same_state(model.model[:3].state_dict(), source.model.model[:3].state_dict())


def test_one_split_for_training_and_validation_is_halved(config_name, train_options, tmp_path):
    yolo, data = YOLO(f"{config_name}.yaml"), tiny_yolo.write_dataset(tmp_path, 40, 0)
    data.write_text(data.read_text().replace("images/val", "images/train"))
    yolo.train(LibreTrainer, data=data, **train_options)
    assert len(get_calibration(yolo).scores) == 20


@pytest.mark.parametrize("channels", [1, 4])
def test_trainer_calibrates_other_channel_counts(channels, config_name, train_options, tmp_path):
    yolo = YOLO(f"{config_name}.yaml")
    data = tiny_yolo.write_dataset(tmp_path, 8, suffix="tiff", channels=channels)
    for path in tmp_path.glob("images/*/*.tiff") if channels == 4 else ():
        pages = cv2.imread(path).transpose(2, 0, 1)
        cv2.imwritemulti(path, np.concatenate([pages, 255 - pages[:1]]))
    yolo.train(LibreTrainer, data=data, **train_options)
    scores = sorted(result.score for result in yolo.predict(tmp_path / "images/val"))
    assert scores == pytest.approx(get_calibration(yolo).scores, abs=1e-2)
