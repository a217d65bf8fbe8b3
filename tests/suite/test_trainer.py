"""Training through `Trainer`, on the cell's GPU when it has one."""

import collections
import os

import pytest
import torch
from transformers import AutoModelForSequenceClassification, Trainer, TrainingArguments

from kit import ranks, task, tiny

STEPS = 60
HELD_OUT = task.examples(128, seed=2)

Training = collections.namedtuple("Training", "trainer folder loss_before spent")


@pytest.fixture(scope="module")
def training(tmp_path_factory):
    folder = tmp_path_factory.mktemp("training")
    arguments = TrainingArguments(
        output_dir=str(folder),
        max_steps=STEPS,
        learning_rate=3e-3,
        per_device_train_batch_size=16,
        logging_steps=10,
        save_steps=STEPS // 2,
        report_to=[],
        disable_tqdm=True,
        dataloader_pin_memory=False,
    )
    trainer = Trainer(model=tiny.classifier(), args=arguments, train_dataset=task.examples(512, seed=1))
    loss_before = trainer.evaluate(HELD_OUT)["eval_loss"]
    ranks.peak_gpu_memory()  # from here on
    spent = {**trainer.train().metrics, "peak_gpu_memory": ranks.peak_gpu_memory()}
    return Training(trainer, folder, loss_before, spent)


def test_loss_falls(training, record_metric, record_metrics):
    logged = [entry["loss"] for entry in training.trainer.state.log_history if "loss" in entry]
    predicted = training.trainer.predict(HELD_OUT)
    accuracy = (predicted.predictions.argmax(-1) == predicted.label_ids).mean()
    loss_after = training.trainer.evaluate(HELD_OUT)["eval_loss"]
    record_metric("eval_loss", loss_after)
    record_metric("eval_accuracy", accuracy)
    record_metrics(training.spent)

    assert len(logged) == STEPS // 10
    assert logged[-1] < logged[0] / 2
    assert loss_after < training.loss_before / 2
    assert accuracy > 0.9


def test_training_used_the_device_that_the_cell_has(training):
    gpus = int(os.environ.get("DLC_MATRIX_GPUS", torch.cuda.device_count()))
    assert training.trainer.model.device.type == ("cuda" if gpus else "cpu")


def test_checkpoint_reloads_to_equal_outputs(training):
    trained = training.trainer.model

    def outputs_of_checkpoint(step):
        path = training.folder / "checkpoint-{}".format(step)
        return tiny.logits(AutoModelForSequenceClassification.from_pretrained(str(path)).to(trained.device), HELD_OUT)

    expected = tiny.logits(trained, HELD_OUT)
    assert torch.allclose(outputs_of_checkpoint(STEPS), expected, rtol=0, atol=1e-6)
    # Or equal outputs would prove nothing about the weights.
    assert not torch.allclose(outputs_of_checkpoint(STEPS // 2), expected, rtol=0, atol=1e-3)
