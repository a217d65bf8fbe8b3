"""Fine-tunes BERT for question answering with DeepSpeed, and writes predictions.json."""

import json
import random
import time
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForQuestionAnswering, AutoTokenizer, set_seed

from kit import ranks, squad, zero

deepspeed = zero.imported()
WARM_UP = 0.1


def load(tokenizer, path):
    found = squad.examples(json.loads(Path(path).read_text(encoding="utf-8")))
    return found, squad.windows(tokenizer, found)


def train(engine, windows, epochs):
    size, order = engine.train_batch_size(), []
    for epoch in range(epochs):
        order += random.Random(epoch).sample(windows, len(windows) - len(windows) % size)
    steps, peak = len(order) // size, engine.optimizer.param_groups[0]["lr"]
    engine.train()
    for step in range(steps):
        done = (step + 0.5) / steps
        for group in engine.optimizer.param_groups:
            group["lr"] = peak * min(done / WARM_UP, (1 - done) / (1 - WARM_UP))
        some = order[step * size : (step + 1) * size][ranks.RANK :: ranks.WORLD_SIZE]
        starts, ends = torch.tensor([(window.start, window.end) for window in some], device=engine.device).t()
        loss = engine(**squad.batch(some, engine.device), start_positions=starts, end_positions=ends).loss
        engine.backward(loss)
        engine.step()
    return loss.item()


def main(orders):
    device = ranks.own_device()
    deepspeed.init_distributed(ranks.BACKEND)
    set_seed(42)
    source, kind = orders["model"], AutoModelForQuestionAnswering
    model = (
        kind.from_config(AutoConfig.from_pretrained(source)) if orders["from_scratch"] else kind.from_pretrained(source)
    )
    tokenizer = AutoTokenizer.from_pretrained(source)
    held_out, windows = load(tokenizer, orders["dev"])
    before = squad.score(held_out, squad.predict(model.to(device), windows, device))

    engine = deepspeed.initialize(model=model, model_parameters=model.parameters(), config_params=orders["config"])[0]
    started = time.monotonic()
    loss = train(engine, load(tokenizer, orders["train"])[1], orders["epochs"])
    found = {"loss": loss, "train_runtime": time.monotonic() - started, "peak_gpu_memory": ranks.peak_gpu_memory()}
    predictions = squad.predict(engine, windows, device)
    if ranks.RANK == 0:
        Path("predictions.json").write_text(json.dumps(predictions))
    facts = {"stage": engine.zero_optimization_stage(), "world_size": engine.world_size, "device": engine.device.type}
    ranks.finish({**found, **facts, "f1_before": before["f1"]})


if __name__ == "__main__":
    main(ranks.orders())
