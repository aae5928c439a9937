from concurrent.futures import ThreadPoolExecutor

import pytest
import tiny
import torch

import libre_plug as libre


@pytest.mark.parametrize("invalid_value", [torch.nan, torch.inf])
def test_non_finite_score_is_flagged(rank, invalid_value):
    model, x = tiny.create_calibrated_model(rank=rank), tiny.create_images(2)
    x[0, 0, 5, 5] = invalid_value
    model(x)
    verdict = libre.verdict(model)
    assert verdict.flagged[0]
    assert verdict.p_value[0] == pytest.approx(1 / 40)
    assert verdict.score[1].isfinite()
    with pytest.raises(libre.InputError, match="NaN or infinite"):
        libre.predict(model, x)


def test_predict_rejects_unbatched_or_out_of_range_input():
    model = tiny.create_calibrated_model(rank=4)
    for x, message in (
        (tiny.create_images(2) * 255, r"not \[0, 1\]"),
        (tiny.create_images(1)[0], r"image\[None\]"),
    ):
        with pytest.raises(libre.InputError, match=message):
            libre.predict(model, x)


def test_concurrent_predict_calls_are_isolated_in_train_mode(rank):
    model = tiny.create_calibrated_model(rank=rank)
    batches = [tiny.create_images(1 + i % 5, seed=i) for i in range(64)]
    expected = [libre.predict(model, x).p_value for x in batches]
    state = tiny.clone_state(model.train())
    with ThreadPoolExecutor(8) as pool:
        actual = list(pool.map(lambda x: libre.predict(model, x).p_value, batches))
    torch.testing.assert_close(actual, expected)
    assert model.training
    assert model.stem[1].training
    assert tiny.is_same_state(model.state_dict(), state)


@pytest.mark.parametrize("grad_enabled", [False, True])
def test_forward_that_skips_the_pre_hook_has_no_verdict(grad_enabled):
    model = tiny.create_calibrated_model("several", rank=4)
    with torch.set_grad_enabled(grad_enabled):
        model(tiny.create_images(2))
        model.forward(tiny.create_images(2, seed=1))
    assert libre.uncertainty(model).shape == (2,)
    with pytest.raises(libre.StateError, match=r"not model\.forward"):
        libre.verdict(model)


def test_score_is_independent_of_the_grad_mode():
    model, scores = tiny.create_calibrated_model("several", rank=4), []
    for context in torch.enable_grad, torch.no_grad, torch.inference_mode:
        with context():
            model(tiny.create_images(3, seed=2))
        scores.append(libre.verdict(model).score.tolist())
    assert scores[0] == scores[1] == scores[2]


def test_failed_forward_does_not_affect_the_next_one():
    model, x = tiny.create_calibrated_model("several", rank=4), tiny.create_images(3, seed=2)
    expected = libre.predict(model, x).score
    with model.after.register_forward_pre_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        libre.predict(model, tiny.create_images(2))
    with pytest.raises(libre.StateError, match=r"did not run \['after'\]"):
        libre.verdict(model)
    assert libre.predict(model, x).score.equal(expected)


@pytest.mark.parametrize("posterior", tiny.POSTERIOR_OPTIONS)
def test_results_have_no_truth_value(posterior):
    model = tiny.create_calibrated_model(**tiny.POSTERIOR_OPTIONS[posterior])
    model(x := tiny.create_images(1, seed=2))
    for result in libre.verdict(model), libre.predict(model, x):
        with pytest.raises(TypeError, match=r"\.flagged"):
            bool(result)
        assert bool(result.flagged) == bool(result.p_value <= 0.05)
