"""Text classification with `Trainer`, as a SageMaker training job."""

import os

from transformers import (
    AutoConfig,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    Trainer,
    TrainingArguments,
    set_seed,
)

from kit import classification, compat, ranks
from kit.hardware import GPUS


def dataset(tokenizer, channel, length):
    inputs, labels = classification.encoded(tokenizer, classification.channel(channel), length)
    return [{**{key: column[n] for key, column in inputs.items()}, "labels": label} for n, label in enumerate(labels)]


def accuracy(predicted):
    return {"accuracy": float((predicted.predictions.argmax(-1) == predicted.label_ids).mean())}


def main(asked):
    own = ("task_name", "model_name_or_path", "max_seq_length", "from_scratch")
    distributed = (
        {"local_rank": int(os.environ["LOCAL_RANK"]), "ddp_backend": ranks.BACKEND} if ranks.WORLD_SIZE > 1 else {}
    )
    arguments = compat.training_arguments(
        TrainingArguments,
        **{name: value for name, value in vars(asked).items() if name not in own},
        **distributed,
        no_cuda=not GPUS,
        average_tokens_across_devices=False,  # or two ranks report twice the loss
    )
    set_seed(0)
    source, kind = asked.model_name_or_path, AutoModelForSequenceClassification
    config, tokenizer = AutoConfig.from_pretrained(source, num_labels=3), AutoTokenizer.from_pretrained(source)
    trainer = Trainer(
        model=kind.from_config(config) if asked.from_scratch else kind.from_pretrained(source, config=config),
        args=arguments,
        train_dataset=dataset(tokenizer, "train", asked.max_seq_length),
        compute_metrics=accuracy,
        **compat.tokenizer_for(Trainer, tokenizer),
    )
    held_out, found = dataset(tokenizer, "test", asked.max_seq_length), {}
    if asked.do_train:
        found["train_runtime"] = trainer.train().metrics["train_runtime"]
        trainer.save_model()
    if asked.do_eval:
        metrics = trainer.evaluate(held_out)
        found.update(eval_loss=metrics["eval_loss"], eval_accuracy=metrics["eval_accuracy"])
    logits = trainer.predict(held_out).predictions if asked.do_predict else None
    if trainer.is_world_process_zero():
        if asked.do_predict:
            classification.write_predictions(logits)
        classification.report(
            **found,
            steps=trainer.state.global_step,
            replicas=arguments.world_size,
            on_gpu=int(trainer.model.device.type == "cuda"),
            peak_gpu_memory=ranks.peak_gpu_memory(),
        )


if __name__ == "__main__":
    main(classification.parse_arguments())
