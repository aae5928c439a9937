"""Converting the real ultralytics models, and predicting through the real `YOLO`."""

import copy
import pickle
import subprocess
import sys

import cv2
import pytest
import tiny
import tiny_yolo
import torch
from tiny_yolo import SIDE, to_bgr_array
from torch.testing import assert_close
from ultralytics import YOLO
from ultralytics.models.yolo.detect import DetectionPredictor
from ultralytics.nn.tasks import DetectionModel

import libre_plug as libre
from libre_plug.adapters import yolov5
from libre_plug.adapters.yolo.host import YoloHost
from libre_plug.conversion.state import get_converted_model
from libre_plug.data.images import LETTERBOX_FILL

FAMILIES = {
    "yolov5n": [1, 2, 4, 17, 20, 23],
    "yolov5n6": [1, 2, 4, 23, 26, 29, 32],
    "yolov8n": [1, 2, 4, 15, 18, 21],
    "yolo11n": [1, 2, 4, 16, 19, 22],
    "yolo26n": [1, 2, 4, 16, 19, 22],
}
POSTERIOR_OPTIONS = {
    "shared": {},
    "full": {"recipe": "paper", "C": 3},
    "dropout": {"posterior": "dropout", "C": 3},
}


@pytest.fixture(scope="module", autouse=True)
def _shorten_refinement():
    with tiny_yolo.shorten_refinement():
        yield


@pytest.fixture(scope="module")
def calibrated_yolo():
    return tiny_yolo.create_calibrated_yolo()


@pytest.fixture
def host(calibrated_yolo):
    yolo = YOLO("yolov8n.yaml")
    yolo.model = copy.deepcopy(calibrated_yolo.model)
    return yolo


@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_keeps_output_and_reverts(name):
    model, x = (
        tiny_yolo.build_yolo(name.replace("n6", "n-p6")).model,
        tiny.create_images(2, side=SIDE),
    )
    expected, state = model(x)[0], tiny.clone_state(model)
    libre.refine(yolov5.attach(model), tiny.create_images(16, side=SIDE))
    assert list(get_converted_model(model).state.posteriors) == [
        f"model.{i}" for i in FAMILIES[name]
    ]
    assert torch.equal(model(x)[0], expected)
    assert libre.uncertainty(model).min() > 0
    assert tiny.is_same_state(libre.revert(model).state_dict(), state)
    assert b"libre_plug" not in pickle.dumps(model)


def test_paper_recipe_converts_head_inputs():
    model, x = tiny_yolo.build_yolo().model, tiny.create_images(4, side=SIDE)
    expected = model(x)[0]
    recipe = libre.Recipe("paper", gamma=0.02)
    converted = get_converted_model(yolov5.attach(model, recipe=recipe, C=3, jitter=0))
    assert list(converted.state.posteriors) == ["model.15", "model.18", "model.21"]
    assert torch.equal(model(x)[0], expected)
    # Equal candidates miss the whole margin, and the hosts multiply their loss by the batch size.
    model.train()(x)
    assert libre.penalty(model).item() == pytest.approx(0.02 * 0.02 * 4)
    assert libre.predict(model, x, candidates=True).candidates.shape == (3, *expected.shape)


@pytest.mark.parametrize("recipe", ["default", "paper"])
def test_refine_trains_full_candidates(recipe):
    model = yolov5.attach(
        tiny_yolo.build_yolo().model, recipe=recipe, C=2, rank=None, layers="model.15"
    )
    before = tiny.clone_state(model.model[15])
    libre.refine(model, tiny.create_images(2, side=SIDE), steps=2)
    assert not tiny.is_same_state(model.model[15].state_dict(), before)


@pytest.mark.parametrize(
    ("name", "head"), [("yolov8n-seg", "Segment"), ("yolov8n-pose", "Pose"), ("yolov8n-obb", "OBB")]
)
def test_attach_rejects_other_tasks(name, head):
    with pytest.raises(libre.ConversionError, match=head):
        yolov5.attach(YOLO(f"{name}.yaml"))


def test_other_models_and_wrapper_are_rejected():
    with pytest.raises(libre.ConversionError, match="holds 0 YOLO models"):
        yolov5.attach(tiny.build_model())
    with pytest.raises(libre.ConversionError, match="Pass that one, 'model'"):
        libre.convert(YOLO("yolov8n.yaml"), "model.model.21")


def test_results_match_predict(host):
    x = tiny.create_images(3, 2, SIDE)
    x[1] = (x[1] + torch.randn_like(x[1]).sign() * 12 / 255).clamp(0, 1)
    expected = libre.predict(host.model, x)
    results = host.predict([to_bgr_array(image) for image in x], imgsz=SIDE)
    for derived_results in results, [r.cpu().numpy() for r in results], [r[:0] for r in results]:
        assert [r.flagged for r in derived_results] == expected.flagged.tolist()
        assert [r.score for r in derived_results] == pytest.approx(
            expected.score.tolist(), abs=1e-2
        )
        assert [r.uncertainty for r in derived_results] == pytest.approx(
            expected.uncertainty.tolist(), 1e-2
        )
    assert len(results[0].boxes) == 0


def test_saved_file_gives_verdicts_without_importing_libre_plug(host, tmp_path):
    host.save(tmp_path / "saved.pt")
    cv2.imwrite(tmp_path / "x.png", to_bgr_array(tiny.create_images(1, 2, SIDE)[0]))
    script = (
        f"from ultralytics import YOLO\nprint(YOLO('saved.pt')('x.png', imgsz={SIDE})[0].p_value)"
    )
    stdout = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path)
    assert float(stdout) == host(tmp_path / "x.png", imgsz=SIDE)[0].p_value


def test_plain_model_keeps_stock_predictor(host):
    assert YOLO("yolov8n.yaml").task_map["detect"]["predictor"] is DetectionPredictor


def test_safetensors_checkpoint_restores_yolo(host, tmp_path):
    libre.save(host.model, tmp_path / "d.safetensors")
    loaded, x = (
        libre.load(YOLO("yolov8n.yaml").model, tmp_path / "d.safetensors"),
        tiny.create_images(2, 3, SIDE),
    )
    assert torch.equal(libre.predict(loaded, x).p_value, libre.predict(host.model, x).p_value)


def test_uncalibrated_size_gives_boxes_and_no_verdict(host):
    (result,) = host.predict(to_bgr_array(tiny.create_images(1, side=SIDE)[0]), imgsz=96)
    assert "boxes" in str(result)
    with pytest.raises(libre.StateError, match=r"\(3, 64, 64\), and these are \(3, 96, 96\)"):
        result.cpu().flagged  # noqa: B018


def test_new_calibration_reaches_cached_predictor(host):
    image = to_bgr_array(tiny.create_images(1, side=SIDE)[0])
    host.predict(image, imgsz=96)
    libre.calibrate(host, tiny.create_images(19, 1, 96))
    assert 0 < host.predict(image, imgsz=96)[0].p_value <= 1


def test_augmented_and_direct_calls_give_unaugmented_verdict(host):
    x = tiny.create_images(2, 2, SIDE)
    expected = libre.predict(host.model, x)
    host.model(x, augment=True)
    assert torch.equal(libre.verdict(host.model).p_value, expected.p_value)
    host.model.predict(x.flip(0))
    assert_close(libre.verdict(host.model).score, expected.score.flip(0))
    assert [r.p_value for r in host.predict(x, augment=True)] == expected.p_value.tolist()


def test_each_video_frame_gets_its_verdict(host, tmp_path):
    writer = cv2.VideoWriter(tmp_path / "v.avi", cv2.VideoWriter_fourcc(*"MJPG"), 5, (SIDE, SIDE))
    for frame in tiny.create_images(3, side=SIDE):
        writer.write(to_bgr_array(frame))
    writer.release()
    streamed = list(host.predict(tmp_path / "v.avi", stream=True, imgsz=SIDE, batch=2))
    single_scores = [host.predict(r.orig_img, imgsz=SIDE)[0].score for r in streamed]
    assert len(set(single_scores)) == 3
    assert [r.score for r in streamed] == pytest.approx(single_scores, abs=1e-3)


def test_score_of_padded_image_has_gradient(host):
    x = tiny.create_images(1, 2, SIDE)
    x[:, :, :16] = LETTERBOX_FILL / 255
    host.model(x.requires_grad_())
    (gradient,) = torch.autograd.grad(libre.verdict(host.model).score.sum(), x)
    assert gradient.isfinite().all()
    assert gradient.any()


def test_image_of_padding_value_has_finite_score(host):
    grey = torch.full((1, 3, SIDE, SIDE), LETTERBOX_FILL / 255)
    assert libre.predict(host.model, grey).score.isfinite()


@pytest.mark.parametrize(
    ("name", "nms"), [("yolov8n", None), ("yolo26n", None), ("yolo26n", False)]
)
def test_decoded_boxes_match_host(name, nms):
    host, x = tiny_yolo.build_yolo(name), tiny.create_images(1, side=SIDE)
    (result,) = host.predict(x, conf=1e-9, max_det=1, nms=nms)
    network = host.predictor.model.model
    best = YoloHost().decode_output(network, network(x)).get_detections(1e-9)[0][:1]
    assert_close(best[:, :4].clamp(0, SIDE), result.boxes.xyxy)
    assert_close(best[:, 4:], result.boxes.data[:, 4:])


@pytest.mark.parametrize("options", POSTERIOR_OPTIONS.values(), ids=POSTERIOR_OPTIONS)
def test_generic_attach_matches_yolov5_attach(options):
    actual, expected = (
        get_converted_model(attach(YOLO("yolov8n.yaml"), **options)).config
        for attach in (libre.attach, yolov5.attach)
    )
    assert actual == expected


def test_attach_rejects_mean_field():
    with pytest.raises(libre.ConversionError, match="mean field"):
        yolov5.attach(YOLO("yolov8n.yaml"), posterior="mean_field", kl_weight=1)


@pytest.mark.parametrize("options", POSTERIOR_OPTIONS.values(), ids=POSTERIOR_OPTIONS)
def test_plain_yolo_loads_every_weight_of_converted_file(options, tmp_path):
    source = tiny_yolo.build_yolo()
    expected = tiny.clone_state(source.model)
    yolov5.attach(source, **options).save(tmp_path / "detector.pt")
    loaded = YOLO("yolov8n.yaml").load(tmp_path / "detector.pt")
    assert tiny.is_same_state(loaded.model.state_dict(), expected)


@pytest.mark.parametrize("options", POSTERIOR_OPTIONS.values(), ids=POSTERIOR_OPTIONS)
def test_converted_yolo_loads_plain_file_and_resets_candidates(options, tmp_path):
    plain = tiny_yolo.build_yolo()
    plain.save(tmp_path / "plain.pt")
    target = yolov5.attach(tiny_yolo.build_yolo(), **options)
    if options.get("posterior") != "dropout":
        libre.refine(target, tiny.create_images(16, side=SIDE), steps=1)
    target.load(tmp_path / "plain.pt")
    expected = yolov5.attach(plain, **options).model.state_dict()
    assert tiny.is_same_state(target.model.state_dict(), expected)


@pytest.mark.parametrize("options", POSTERIOR_OPTIONS.values(), ids=POSTERIOR_OPTIONS)
@pytest.mark.parametrize("layer", ["model.0", "model.3"])
def test_conv_block_keeps_candidates_after_fuse(layer, options):
    model = yolov5.attach(tiny_yolo.build_yolo().model, layers=layer, **options)
    x = tiny.create_images(2, side=SIDE)
    expected = libre.predict(model, x)
    assert expected.uncertainty.min() > 0
    reloaded = tiny.copy_by_pickle(model).fuse(verbose=False)
    for fused in reloaded, tiny.copy_by_pickle(model.fuse(verbose=False)), model:
        assert not hasattr(fused.get_submodule(layer), "bn")
        actual = libre.predict(fused, x)
        assert_close(actual.uncertainty, expected.uncertainty, rtol=1e-2, atol=0)
        assert_close(actual.output[0], expected.output[0], rtol=1e-2, atol=0.1)


@pytest.mark.parametrize("options", POSTERIOR_OPTIONS.values(), ids=POSTERIOR_OPTIONS)
def test_attach_restores_detector_that_rebuild_dropped(options):
    source = yolov5.attach(tiny_yolo.build_yolo(), **options).model
    if options.get("posterior") != "dropout":
        libre.refine(source, tiny.create_images(16, side=SIDE), steps=1)
    rebuilt = DetectionModel(source.yaml, verbose=False).eval()
    rebuilt.load(source, verbose=False)
    yolov5.attach(rebuilt, checkpoint={"model": source})
    assert tiny.is_same_state(rebuilt.state_dict(), source.state_dict())
    x = tiny.create_images(2, 5, SIDE)
    assert libre.predict(rebuilt, x).score.equal(libre.predict(source, x).score)


def test_attach_rejects_fused_checkpoint_and_other_recipe(host):
    with pytest.raises(libre.ConversionError, match="Omit recipe="):
        yolov5.attach(YOLO("yolov8n.yaml"), checkpoint=host.model, recipe="paper")
    with pytest.raises(libre.ConversionError, match="it is fused"):
        yolov5.attach(YOLO("yolov8n.yaml"), checkpoint=host.model.fuse())


@pytest.mark.parametrize("is_read", [False, True])
def test_verdict_after_host_predict_never_describes_earlier_forward(host, is_read):
    earlier, later = tiny.create_images(2, 2, SIDE).split(1)
    for _ in range(2):  # The second call uses the cached predictor.
        host.model(earlier)
        if is_read:
            libre.verdict(host.model)
        host.predict(later)
        with pytest.raises(libre.StateError, match="A copy of this model ran"):
            libre.verdict(host.model)


def test_direct_call_after_failed_forward_gets_its_verdict(host):
    x = tiny.create_images(1, 2, SIDE)
    expected = libre.predict(host.model, x).score
    with pytest.raises(RuntimeError):
        host.model(torch.rand(1, 3, 40, 40))  # Not a multiple of the stride.
    host.model.predict(x)
    assert_close(libre.verdict(host.model).score, expected)
