"""Trains a tiny T5 under ZeRO so that a middle checkpoint is the best, and saves the weights that it ends with."""

import torch
from transformers import AutoTokenizer, T5ForConditionalGeneration, Trainer, TrainingArguments

from kit import compat, ranks, squad, text, zero
from kit.hardware import GPUS

deepspeed = zero.imported()


def dataset(tokenizer, count, seed):
    def ids(words, length):
        return tokenizer(words, max_length=length, truncation=True)["input_ids"]

    return [
        {"input_ids": ids(f"question: {one.question} context: {one.context}", 512), "labels": ids(one.answers[0], 16)}
        for one in squad.examples(text.questions(count, seed))
    ]


def main(orders):
    stage, dtype = orders["stage"], orders["dtype"]
    batch = dict.fromkeys(["train_batch_size", "train_micro_batch_size_per_gpu"], "auto")
    # Before the model: this sets up the ranks, and tells `from_pretrained` to partition what it loads.
    arguments = compat.training_arguments(
        TrainingArguments,
        output_dir="out",
        deepspeed=zero.config(stage, dtype, **batch),
        max_steps=orders["steps"],
        learning_rate=0.02,
        adafactor=True,
        per_device_train_batch_size=1,
        per_device_eval_batch_size=1,
        evaluation_strategy="steps",
        eval_steps=1,
        save_steps=1,
        load_best_model_at_end=True,
        metric_for_best_model="merit",
        no_cuda=not GPUS,
        ddp_backend=ranks.BACKEND,
        **{dtype: True} if dtype != "fp32" else {},
    )
    deepspeed.init_distributed(ranks.BACKEND)  # on a CPU, the arguments set up only torch's side
    model = T5ForConditionalGeneration.from_pretrained("t5")
    partitioned = all(hasattr(parameter, "ds_tensor") for parameter in model.parameters())
    tokenizer = AutoTokenizer.from_pretrained("tokenizer")
    trainer = Trainer(
        model=model,
        args=arguments,
        train_dataset=dataset(tokenizer, 8, seed=1),
        eval_dataset=dataset(tokenizer, 2, seed=2),
        compute_metrics=lambda _: {"merit": -abs(trainer.state.global_step - orders["best"])},
    )
    trained = trainer.train()
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        final = {name: parameter.detach().float().cpu().clone() for name, parameter in model.named_parameters()}
    if ranks.RANK == 0:
        torch.save(final, "final.pt")
    engine = trainer.deepspeed
    found = {"partitioned": partitioned, "stage": engine.zero_optimization_stage(), "world_size": engine.world_size}
    ranks.finish({**trained.metrics, **found, "peak_gpu_memory": ranks.peak_gpu_memory()})


if __name__ == "__main__":
    main(ranks.orders())
