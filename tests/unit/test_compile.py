"""`torch.compile` at inference."""

import pytest
import tiny
import torch

import libre_plug as libre


@pytest.fixture(autouse=True)
def _reset_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize("name", ["residual", "several"])
def test_inference_compiles_without_a_graph_break_or_recompilation(name, rank):
    model, graphs = tiny.create_calibrated_model(name, rank), []

    def record_graph(graph, example_inputs):
        graphs.append(graph)
        return graph.forward

    compiled = torch.compile(model, backend=record_graph, fullgraph=True)
    for seed in range(2, 6):
        x = tiny.create_images(3, seed)
        expected = libre.predict(model, x)
        model(tiny.create_images(1))
        for _ in range(2):
            with torch.no_grad():
                assert torch.equal(compiled(x), expected.output)
        assert torch.equal(libre.verdict(compiled).score, expected.score)
        assert torch.equal(libre.verdict(compiled).p_value, expected.p_value)
        assert torch.equal(libre.predict(compiled, x).score, expected.score)
        # The model's pre-hook is a frame of its own, with a graph if it applies pixel filters.
        assert len(graphs) == (2 if rank else 1)
    with torch.no_grad():
        compiled(tiny.create_images(3, side=24))
    with pytest.raises(libre.StateError, match="calibration is for inputs of shape"):
        _ = libre.verdict(compiled).flagged


def test_graph_of_the_plain_model_is_not_reused_after_conversion(rank):
    x, model = tiny.create_images(3), tiny.create_calibrated_model(rank=rank)
    expected = libre.predict(model, x).score
    with torch.no_grad():
        for network in tiny.build_model(), model:
            torch.compile(network, backend="eager", fullgraph=True)(x)
    assert torch.equal(libre.verdict(model).score, expected)
