"""Trackers under PaddleNLP's `Trainer`."""

import paddle
import pytest
from paddlenlp.trainer import Trainer, TrainerCallback, TrainingArguments, integrations

from kit import trackers


class Line(paddle.nn.Linear):
    def forward(self, x):
        return {"loss": super().forward(x).pow(2).mean()}


class Scripted(Trainer):
    def log(self, logs, **options):
        super().log(trackers.scripted(logs, self.state.global_step), **options)


def trainer_for(tracker, folder, callbacks=(), **more):
    known = tracker.name in integrations.INTEGRATION_TO_CALLBACK
    if not known:
        from swanlab.integration.paddlenlp import SwanLabCallback

        callbacks = [SwanLabCallback()]
    arguments = TrainingArguments(
        output_dir=str(folder / "out"),
        logging_dir=str(tracker.folder),
        report_to=[tracker.name] if known else [],
        max_steps=trackers.STEPS,
        logging_steps=trackers.EVERY,
        device="cpu",
        disable_tqdm=True,
        **more,
    )
    return Scripted(model=Line(1, 1), args=arguments, train_dataset=[{"x": [1.0]}] * 64, callbacks=list(callbacks))


@pytest.mark.parametrize("kind", trackers.EACH)
def test_every_point_reaches_the_trackers_files(kind, tmp_path, monkeypatch):
    tracker = kind(tmp_path / "logs", monkeypatch)
    trackers.check(tracker, trainer_for(tracker, tmp_path), TrainerCallback)


class Trial(TrainerCallback):
    """As a search over hyperparameters would."""

    def on_train_begin(self, args, state, control, **kwargs):
        state.trial_name = "trial-7"


@pytest.mark.requires("wandb")
def test_wandb_names_the_run_after_the_trial_and_logs_the_model(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_LOG_MODEL", "checkpoint")
    tracker = trackers.WandB(tmp_path / "logs", monkeypatch)
    trainer = trainer_for(tracker, tmp_path, run_name="search", save_steps=150)
    trainer.callback_handler.callbacks.insert(0, Trial())
    trackers.check(tracker, trainer, TrainerCallback)

    run = tracker.records("run")[-1]
    assert (run["display_name"], run["run_group"]) == ("trial-7", "search")
    artifacts = {one["name"]: one for one in tracker.records("artifact") if one["type"] == "model"}
    assert artifacts.keys() == {"checkpoint-trial-7", "model-trial-7"}
    for artifact in artifacts.values():
        assert "model_state.pdparams" in [entry["path"] for entry in artifact["manifest"]["contents"]]
