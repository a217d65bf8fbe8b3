"""Trackers under transformers' `Trainer`."""

import pytest
import torch
from transformers import Trainer, TrainerCallback, TrainingArguments

from kit import compat, trackers
from kit.hardware import GPUS
from kit.visualdl_callback import VisualDLCallback


class Line(torch.nn.Linear):
    def forward(self, x):
        return {"loss": super().forward(x).pow(2).mean()}


class Scripted(Trainer):
    def log(self, logs, *more, **options):
        super().log(trackers.scripted(logs, self.state.global_step), *more, **options)


@pytest.mark.parametrize("kind", trackers.EACH)
def test_every_point_reaches_the_trackers_files(kind, tmp_path, monkeypatch):
    tracker = kind(tmp_path / "logs", monkeypatch)
    own = [VisualDLCallback(tracker.folder)] if kind is trackers.VisualDL else []
    arguments = compat.training_arguments(
        TrainingArguments,
        output_dir=str(tmp_path / "out"),
        logging_dir=str(tracker.folder),
        report_to=[] if own else [kind.name],
        max_steps=trackers.STEPS,
        logging_steps=trackers.EVERY,
        no_cuda=not GPUS,
    )
    trainer = Scripted(model=Line(1, 1), args=arguments, train_dataset=[{"x": [1.0]}] * 64, callbacks=own)
    trackers.check(tracker, trainer, TrainerCallback)
