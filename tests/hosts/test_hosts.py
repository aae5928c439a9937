"""Training with `penalty` in Lightning, in Hugging Face's Trainer, and under torch.compile."""

import copy

import lightning
import pytest
import tiny
import torch
import transformers
from lightning.pytorch.callbacks import EMAWeightAveraging, StochasticWeightAveraging
from safetensors.torch import load_file
from torch.nn.functional import cross_entropy
from torch.testing import assert_close
from torch.utils.data import DataLoader

import libre_plug as libre
from libre_plug.adapters import classifier
from libre_plug.conversion.state import get_converted_model

X, Y = tiny.create_images(16), torch.arange(16) % tiny.CLASSES


class Module(lightning.LightningModule):
    def __init__(self, rank, lr=1e-2):
        super().__init__()
        self.network, self.lr = tiny.create_converted_model(rank=rank).train(), lr

    def training_step(self, batch, index):
        return cross_entropy(self.network(batch[0]), batch[1]) + libre.penalty(self.network)

    validation_step = training_step

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), self.lr)


@pytest.mark.filterwarnings("ignore")
def test_lightning_checkpoint_restores_detector_trained_with_autocast(rank, tmp_path):
    module, data = Module(rank), DataLoader(list(zip(X, Y, strict=True)), 4)
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=2, precision="bf16-mixed", accumulate_grad_batches=2,
        default_root_dir=tmp_path, logger=False, enable_progress_bar=False,
    )  # fmt: skip
    trainer.fit(module, data, data)
    restored = Module.load_from_checkpoint(trainer.checkpoint_callback.best_model_path, rank=rank)
    actual, expected = (libre.calibrate(x, tiny.create_images(20, 1)) for x in (restored, module))
    assert actual.scores == expected.scores


class AttachingModule(Module):
    """Its checkpoint holds the converted network as a hyperparameter."""

    def __init__(self, network, posterior):
        super(Module, self).__init__()
        self.save_hyperparameters()
        options = {"rank": None} | tiny.POSTERIOR_OPTIONS[posterior]
        self.network, self.lr = libre.attach(network, layers="block", C=3, **options), 1e-3


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("precision", "posterior"),
    [("bf16-true", "shared"), ("16-true", "shared"), ("64-true", "shared"), ("bf16-true", "full")],
)
def test_lightning_true_precision_and_saved_hyperparameters(precision, posterior, tmp_path):
    module = AttachingModule(tiny.build_model().train(), posterior)
    module.configure_optimizers = lambda: torch.optim.SGD(module.parameters(), 1e-2)
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=2, precision=precision, default_root_dir=tmp_path,
        logger=False, enable_progress_bar=False, enable_model_summary=False,
    )  # fmt: skip
    trainer.fit(module, DataLoader(list(zip(X, Y, strict=True)), 8))
    path = trainer.checkpoint_callback.best_model_path
    restored = AttachingModule.load_from_checkpoint(path, weights_only=False)
    assert libre.summary(restored).refined
    actual, expected = (libre.predict(x.network.float(), X).score for x in (restored, module))
    assert_close(actual, expected)
    with pytest.raises(libre.ConversionError, match="already converted"):
        libre.attach(restored.network, layers="stem")


def fit_lightning(module, data, callback, epochs):
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=epochs, callbacks=[callback], logger=False,
        enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False,
    )  # fmt: skip
    trainer.fit(module, data)
    return module.network.eval()


@pytest.mark.filterwarnings("ignore")
def test_lightning_swa_refills_batch_norm_of_full_candidates():
    data = DataLoader(list(zip(X, Y, strict=True)), 8)
    plain = tiny.build_model()
    torch.optim.swa_utils.update_bn(data, plain)
    # With a negligible learning rate, only the statistics change.
    callback = StochasticWeightAveraging(1e-9, swa_epoch_start=1, annealing_epochs=1, device=None)
    model = fit_lightning(Module(None, lr=1e-9), data, callback, epochs=3)
    for candidate in tiny.get_posterior(model).candidates:
        assert_close(candidate.bn2.running_var, plain.block.bn2.running_var, rtol=0.2, atol=0)
    assert_close(model(X), plain(X), atol=0.02, rtol=0)


@pytest.mark.filterwarnings("ignore")
def test_lightning_ema_never_leaves_average_of_fits():
    module, fits = Module(4), []
    storage = get_converted_model(module).state.scorer.storage

    def record_fit(*_):
        fits.append(copy.deepcopy(storage.get_fit()))

    module.on_before_backward = record_fit
    data = DataLoader(list(zip(tiny.create_images(160), Y.repeat(10), strict=True)), 8)
    model = fit_lightning(module, data, EMAWeightAveraging(decay=0.9), epochs=2)
    libre.calibrate(model, tiny.create_images(20, 1))
    (final_fit,) = storage.get_fit()
    assert len({fit["directions"].sum().item() for (fit,) in fits}) > 2
    assert any(tiny.is_same_state(final_fit, fit) for (fit,) in fits)


class Trainer(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, **options):
        loss, outputs = super().compute_loss(model, inputs, True, **options)
        loss = loss + libre.penalty(model)
        return (loss, outputs) if return_outputs else loss


@pytest.fixture(scope="module")
def resnet():
    return transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")


def fit_trainer(trainer_type, model, x, directory, resume=None, **options):
    data = [{"pixel_values": image, "labels": label} for image, label in zip(x, Y, strict=False)]
    arguments = transformers.TrainingArguments(
        directory, use_cpu=True, report_to="none", disable_tqdm=True,
        **{"save_strategy": "no", "max_steps": 2, "per_device_train_batch_size": 8} | options,
    )  # fmt: skip
    trainer = trainer_type(model, arguments, train_dataset=data, eval_dataset=data[:2])
    trainer.train(resume)
    return trainer.evaluate()["eval_loss"]


def test_trainer_weights_match_plain_training(resnet, tmp_path):
    x = classifier.IMAGENET.to_input(tiny.create_images(20, side=32))
    plain, model = copy.deepcopy(resnet), classifier.attach(copy.deepcopy(resnet))
    expected_loss = fit_trainer(transformers.Trainer, plain, x, tmp_path)
    assert fit_trainer(Trainer, model, x, tmp_path) == expected_loss
    libre.calibrate(model, x[16:], 0.2)
    libre.save(model, tmp_path / "detector")
    result = libre.predict(libre.load(copy.deepcopy(resnet), tmp_path / "detector"), x)
    assert result.output.logits.equal(plain.eval()(pixel_values=x).logits)
    model.eval()(pixel_values=x)
    assert libre.verdict(model).flagged.equal(result.flagged)


def build_resnet():
    torch.manual_seed(0)
    config = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8, 8, 16], depths=[1, 1, 1], num_labels=5
    )
    return transformers.ResNetForImageClassification(config)


def build_vit():
    sizes = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2}
    config = transformers.ViTConfig(**sizes, image_size=16, patch_size=4, num_labels=5)
    return transformers.ViTForImageClassification(config).eval()


@pytest.mark.parametrize("recipe", ["default", "paper"])
def test_trainer_resumes_unfinished_run_with_autocast(recipe, tmp_path):
    uninterrupted, resumed = (
        classifier.attach(build_resnet(), recipe=recipe, C=3) for _ in range(2)
    )
    options = {"bf16": True, "save_strategy": "steps", "save_steps": 1, "learning_rate": 1e-2}
    x = classifier.IMAGENET.to_input(tiny.create_images(16, side=32))
    fit_trainer(Trainer, uninterrupted, x, tmp_path, max_steps=4, **options)
    halfway = load_file(tmp_path / "checkpoint-2/model.safetensors")
    assert not halfway["classifier.1.weight"].equal(uninterrupted.classifier[1].weight)
    initial_states = []
    resumed.register_forward_pre_hook(lambda *_: initial_states.append(tiny.clone_state(resumed)))
    fit_trainer(
        Trainer, resumed, x, tmp_path, str(tmp_path / "checkpoint-2"), max_steps=4, **options
    )
    assert tiny.is_same_state(initial_states[0], halfway)
    assert libre.summary(resumed).refined
    if recipe == "default":  # Full candidates are drawn by a step count that restarts.
        assert_close(list(resumed.parameters()), list(uninterrupted.parameters()))


@pytest.mark.parametrize("recipe", ["default", "paper"])
def test_trainer_resumes_every_tensor_of_a_vit(recipe, tmp_path):
    build_vit().save_pretrained(tmp_path / "plain")
    load_vit = transformers.ViTForImageClassification.from_pretrained
    trained, resumed = (
        classifier.attach(load_vit(tmp_path / "plain"), recipe=recipe, C=3) for _ in range(2)
    )
    options, states = {"save_strategy": "steps", "save_steps": 2, "learning_rate": 1e-2}, []
    fit_trainer(Trainer, trained, X * 2 - 1, tmp_path, **options)
    resumed.register_forward_pre_hook(lambda *_: states.append(tiny.clone_state(resumed)))
    checkpoint = str(tmp_path / "checkpoint-2")
    fit_trainer(Trainer, resumed, X * 2 - 1, tmp_path, checkpoint, max_steps=3, **options)
    assert tiny.is_same_state(states[0], trained.state_dict())


def test_transformers_vit_keeps_logits():
    model, x = build_vit(), X * 2 - 1
    expected = model(x).logits
    libre.refine(classifier.attach(model), x)
    assert libre.predict(model, x).output.logits.allclose(expected, atol=1e-6)


@pytest.mark.parametrize("options", tiny.POSTERIOR_OPTIONS.values(), ids=tiny.POSTERIOR_OPTIONS)
@pytest.mark.parametrize("has_run", [False, True], ids=["new", "hooks installed"])
def test_transformers_vit_returns_one_hidden_state_per_layer(options, has_run):
    model, x = build_vit(), X * 2 - 1
    expected = (model if has_run else copy.deepcopy(model))(x, output_hidden_states=True)
    libre.attach(model, C=3, **{"rank": None, "jitter": 1e-4, "dropout": 1e-6} | options)
    actual = model(x, output_hidden_states=True)
    assert len(actual.hidden_states) == 4
    assert_close(actual.hidden_states, expected.hidden_states, atol=1e-3, rtol=0)


@pytest.mark.parametrize("recipe", ["default", "paper"])
@pytest.mark.parametrize("build", [build_resnet, build_vit])
def test_from_pretrained_restores_every_plain_weight(build, recipe, tmp_path):
    plain = build()
    plain.save_pretrained(tmp_path / "plain")
    # A loaded ViT renames its keys when it is saved.
    model = classifier.attach(plain.from_pretrained(tmp_path / "plain"), recipe=recipe, C=3)
    tiny.copy_by_pickle(copy.deepcopy(model)).save_pretrained(tmp_path / "converted")
    loaded = plain.from_pretrained(tmp_path / "converted")
    assert tiny.is_same_state(loaded.state_dict(), plain.state_dict())
    assert len(load_file(tmp_path / "converted/model.safetensors")) == len(model.state_dict())


def test_converted_model_strictly_loads_save_pretrained_file(tmp_path):
    model, other = (classifier.attach(build_resnet()) for _ in range(2))
    libre.refine(model, classifier.IMAGENET.to_input(X)).save_pretrained(tmp_path)
    other.load_state_dict(load_file(tmp_path / "model.safetensors"))
    assert tiny.is_same_state(other.state_dict(), model.state_dict())


@pytest.mark.parametrize("options", [{}, {"rank": 4}, {"posterior": "mean_field", "kl_weight": 1}])
def test_compiled_training_matches_eager_training(options):
    eager, model = (tiny.create_converted_model(**options).train() for _ in range(2))
    compiled = torch.compile(model, backend="aot_eager")
    for network in eager, compiled:
        optimizer = torch.optim.SGD(network.parameters(), 0.01)
        for step in range(3):
            tiny.run_training_step(network, optimizer, step)
    assert_close(model.state_dict(), eager.state_dict(), atol=1e-3, rtol=1e-3)
    libre.calibrate(compiled, tiny.create_images(20, 9))
    assert_close(libre.predict(compiled, X).p_value, libre.predict(model, X).p_value)
