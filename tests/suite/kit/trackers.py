"""Each tracker: how to keep it offline, what it writes with, and how to read its files back."""

import json
import subprocess
import sys

import pytest

STEPS, EVERY = 200, 20
LOGGED = list(range(EVERY, STEPS + 1, EVERY))


def scripted(logs, step):
    """In place of what a trainer measured."""
    return {"loss": 100 - 0.4 * step, "learning_rate": 0.1, "global_step": step} if "loss" in logs else logs


def assert_every_point_is_there(tracker):
    for name in ("loss", "learning_rate", "global_step"):
        # Some add the step to the summary that follows the last one.
        points = sorted(set(tracker.series(f"train/{name}")))
        assert [step for step, _ in points] == LOGGED, name
        assert [value for _, value in points] == pytest.approx([scripted(["loss"], step)[name] for step in LOGGED])


class Tracker:
    name = writer = None
    variables = ()

    def __init__(self, folder, monkeypatch):
        self.folder = folder
        folder.mkdir()
        for name, value in dict(self.variables).items():
            monkeypatch.setenv(name, value.format(folder))

    def is_open(self, callbacks):
        [writer] = [getattr(callback, self.writer) for callback in callbacks if hasattr(callback, self.writer)]
        # transformers 4.6 closes TensorBoard's, which then has no files, but keeps it.
        return writer is not None and getattr(writer, "all_writers", True) is not None

    def start(self):
        """What a user has to do before training."""

    def finish(self):
        """And after it."""


class TensorBoard(Tracker):
    name, writer = "tensorboard", "tb_writer"
    variables = (("TENSORBOARD_LOGGING_DIR", "{}"),)

    def series(self, tag):
        from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

        events = EventAccumulator(str(self.folder)).Reload()
        return [(event.step, event.value) for event in events.Scalars(tag)] if tag in events.Tags()["scalars"] else []


class VisualDL(Tracker):
    name, writer = "visualdl", "vdl_writer"

    def series(self, tag):
        from visualdl import LogReader

        [path] = self.folder.glob("vdlrecords.*")
        return [(point.id, point.value) for point in LogReader(file_path=str(path)).get_data("scalar", tag)]


class WandB(Tracker):
    name = "wandb"
    variables = (
        ("WANDB_MODE", "offline"),
        ("WANDB_ERROR_REPORTING", "false"),
        ("WANDB_CONSOLE", "off"),
        *((f"WANDB_{kind}DIR", "{}") for kind in ("", "CACHE_", "CONFIG_", "DATA_")),
    )
    _records = None

    def is_open(self, callbacks):
        return sys.modules["wandb"].run is not None

    def finish(self):
        import wandb

        wandb.finish()
        wandb.teardown()  # or the next run would keep these variables

    def records(self, kind):
        if self._records is None:
            [path] = self.folder.glob("wandb/offline-run-*/*.wandb")
            printed = subprocess.check_output([sys.executable, "-m", "wandb", "leet", "inspect", "--json", str(path)])
            self._records = [json.loads(line) for line in printed.splitlines()]
        return [record[kind] for record in self._records if kind in record]

    def series(self, tag):
        rows = [history["item"] for history in self.records("history")]
        return [(row["train/global_step"], row[tag]) for row in rows if tag in row]


class SwanLab(Tracker):
    name = "swanlab"
    variables = (("SWANLAB_MODE", "offline"), ("SWANLAB_LOG_DIR", "{}"), ("SWANLAB_SAVE_DIR", "{}"))

    def is_open(self, callbacks):
        return sys.modules["swanlab"].has_run()

    def start(self):
        import swanlab

        swanlab.init(mode="offline", log_dir=str(self.folder))

    def finish(self):
        sys.modules["swanlab"].finish()

    def series(self, tag):
        # Its public interface reads only from its server.
        from swanlab.proto.swanlab.record.v1.record_pb2 import Record
        from swanlab.sdk.internal.core_python.store import DataStoreReader

        [path], reader = self.folder.glob("run-*/*.swanlab"), DataStoreReader()
        reader.open(path)
        scalars = [Record.FromString(record).scalar for record in iter(reader.scan, None)]
        reader.close()
        return [(scalar.step, scalar.value.number) for scalar in scalars if scalar.key == tag]


EACH = [
    pytest.param(kind, marks=pytest.mark.requires(kind.name), id=kind.name)
    for kind in (TensorBoard, WandB, SwanLab, VisualDL)
]


def check(tracker, trainer, callback_class):
    """Trains, and holds the tracker's files against what was logged."""
    opened = []

    class Witness(callback_class):  # last in line, so it sees what the others did
        def on_train_begin(self, *_, **__):
            opened.append(tracker.is_open(trainer.callback_handler.callbacks))

    trainer.add_callback(Witness)
    tracker.start()
    try:
        trainer.train()
    finally:
        tracker.finish()
    assert opened == [True]
    assert not tracker.is_open(trainer.callback_handler.callbacks)
    assert_every_point_is_there(tracker)
