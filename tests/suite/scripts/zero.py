"""Trains the tiny classifier at each ZeRO stage, and again from a checkpoint. One start-up serves them all."""

import time
import traceback

import torch

from kit import ranks, tiny, zero

deepspeed = zero.imported()


def engine_for(stage, dtype, seed):
    model = tiny.classifier(seed).to(ranks.own_device())
    config = zero.config(stage, dtype, train_batch_size=tiny.BATCH, gradient_clipping=0.0)
    adam = tiny.optimizer(model)
    engine = deepspeed.initialize(model=model, optimizer=adam, config_params=config)[0]
    for state in adam.state.values():
        state["step"] *= 0  # some of DeepSpeed's wrappers take an empty step, which shifts Adam's bias correction
    return engine


def train(engine, batches):
    losses = []
    for rows in batches:
        loss = engine(**tiny.batch(rows[ranks.RANK :: ranks.WORLD_SIZE], engine.device)).loss
        engine.backward(loss)
        engine.step()
        total = loss.detach().float().clone()
        torch.distributed.all_reduce(total)
        losses.append(float(total) / ranks.WORLD_SIZE)
    return losses


def stage_at_work(engine):
    """By what is partitioned, and not by what the configuration says."""
    if all(hasattr(parameter, "ds_tensor") for parameter in engine.module.parameters()):
        return 3
    if hasattr(engine.optimizer, "partition_gradients"):
        return 2 if engine.optimizer.partition_gradients else 1
    return 0


def scenario(stage, dtype):
    batches, started = tiny.batches(), time.monotonic()
    half, folder = len(batches) * 2 // 3, f"stage{stage}"
    engine = engine_for(stage, dtype, seed=0)
    losses = train(engine, batches[:half])
    engine.save_checkpoint(folder)
    losses += train(engine, batches[half:])
    found = {
        "stages": [engine.zero_optimization_stage(), stage_at_work(engine)],
        "dtype": next(name for name, kind in ranks.DTYPES.items() if kind == next(engine.module.parameters()).dtype),
        "world_size": engine.world_size,
        "device": engine.device.type,
        "losses": losses,
        "train_runtime": time.monotonic() - started,
        "peak_gpu_memory": ranks.peak_gpu_memory(),
    }
    resumed = engine_for(stage, dtype, seed=1)
    resumed.load_checkpoint(folder)
    return {**found, "resumed_at": resumed.global_steps, "resumed_losses": train(resumed, batches[half:])}


def main(orders):
    ranks.own_device()
    deepspeed.init_distributed(ranks.BACKEND)
    results = {}
    for stage in orders["stages"]:
        try:
            results[stage] = scenario(stage, orders["dtype"])
        except Exception:  # so that it fails this stage's tests alone
            results[stage] = {"error": traceback.format_exc()}
    ranks.finish(results)


if __name__ == "__main__":
    main(ranks.orders())
