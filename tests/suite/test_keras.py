"""Training a transformers model in TensorFlow, on the cell's GPU when it has one."""

import collections
import os

import numpy as np
import pytest
import tensorflow as tf
from transformers import TFAutoModelForSequenceClassification, TFBertForSequenceClassification

from kit import task

Training = collections.namedtuple("Training", "model losses logits_before")


def arrays(count, seed):
    rows = task.examples(count, seed)
    return np.array([row["input_ids"] for row in rows], "int32"), np.array([row["labels"] for row in rows], "int32")


HELD_OUT, LABELS = arrays(128, seed=2)


def logits(model):
    return model(tf.constant(HELD_OUT), training=False).logits.numpy()


def loss_of(outputs):
    return float(np.mean(tf.nn.sparse_softmax_cross_entropy_with_logits(LABELS, outputs)))


@pytest.fixture(scope="module")
def training():
    tf.random.set_seed(0)
    model = TFBertForSequenceClassification(task.config())
    before = logits(model)
    model.compile(tf.keras.optimizers.Adam(3e-3), tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    history = model.fit(*arrays(512, seed=1), batch_size=16, epochs=3, shuffle=False, verbose=0).history
    return Training(model, history["loss"], before)


def test_loss_falls(training, record_metric):
    after = logits(training.model)
    accuracy = (after.argmax(-1) == LABELS).mean()
    record_metric("eval_loss", loss_of(after))
    record_metric("eval_accuracy", accuracy)

    assert training.losses[-1] < training.losses[0] / 2
    assert loss_of(after) < loss_of(training.logits_before) / 2
    assert accuracy > 0.9


def test_training_used_the_device_that_the_cell_has(training):
    gpus = int(os.environ.get("DLC_MATRIX_GPUS", len(tf.config.list_physical_devices("GPU"))))
    assert ("GPU" if gpus else "CPU") in training.model.trainable_weights[-1].device


def test_checkpoint_reloads_to_equal_outputs(training, tmp_path):
    training.model.save_pretrained(str(tmp_path))
    reloaded = logits(TFAutoModelForSequenceClassification.from_pretrained(str(tmp_path)))
    assert np.allclose(reloaded, logits(training.model), rtol=0, atol=1e-5)
    assert not np.allclose(reloaded, training.logits_before, rtol=0, atol=1e-3)
