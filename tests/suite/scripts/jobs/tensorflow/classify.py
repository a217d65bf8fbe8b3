"""Text classification with Keras, as a SageMaker training job."""

import json
import os
import time

import tensorflow as tf
from transformers import AutoConfig, AutoTokenizer, TFAutoModelForSequenceClassification

from kit import classification, compat
from kit.hardware import GPUS


def dataset(tokenizer, channel, length):
    inputs, labels = classification.encoded(tokenizer, classification.channel(channel), length, padding=True)
    options = tf.data.Options()
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.DATA
    return tf.data.Dataset.from_tensor_slices((dict(inputs), labels)).with_options(options)


def main(asked):
    hosts = json.loads(os.environ["SM_HOSTS"])
    strategy = tf.distribute.MultiWorkerMirroredStrategy() if len(hosts) > 1 else tf.distribute.get_strategy()
    replicas, keras = strategy.num_replicas_in_sync, compat.keras()
    tf.random.set_seed(0)
    source, kind = asked.model_name_or_path, TFAutoModelForSequenceClassification
    config, tokenizer = AutoConfig.from_pretrained(source, num_labels=3), AutoTokenizer.from_pretrained(source)
    with strategy.scope():
        model = kind.from_config(config) if asked.from_scratch else kind.from_pretrained(source, config=config)
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile(keras.optimizers.Adam(asked.learning_rate), loss, [keras.metrics.SparseCategoricalAccuracy()])
    held_out, found = dataset(tokenizer, "test", asked.max_seq_length), {}
    if asked.do_train:
        rows = dataset(tokenizer, "train", asked.max_seq_length).repeat().shuffle(1000, seed=0)
        started = time.monotonic()
        model.fit(rows.batch(asked.per_device_train_batch_size * replicas), steps_per_epoch=asked.max_steps, verbose=0)
        found["train_runtime"] = time.monotonic() - started
    if asked.do_eval:
        metrics = model.evaluate(held_out.batch(asked.per_device_eval_batch_size * replicas), verbose=0)
        found.update(eval_loss=metrics[0], eval_accuracy=metrics[1])
    if os.environ["SM_CURRENT_HOST"] != hosts[0]:
        return
    model.save_pretrained(asked.output_dir)
    tokenizer.save_pretrained(asked.output_dir)
    if asked.do_predict:
        batches = held_out.batch(asked.per_device_eval_batch_size)
        logits = [model(inputs, training=False).logits for inputs, _ in batches]
        classification.write_predictions(tf.concat(logits, 0).numpy())
    classification.report(
        **found,
        steps=int(model.optimizer.iterations.numpy()),
        replicas=replicas,
        on_gpu=int("GPU" in model.trainable_weights[-1].device),
        peak_gpu_memory=compat.peak_tensorflow_memory(tf) if GPUS else None,
    )


if __name__ == "__main__":
    main(classification.parse_arguments())
