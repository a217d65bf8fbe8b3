"""VisualDL for transformers, which has no callback for it."""

from transformers import TrainerCallback
from transformers.integrations import rewrite_logs


class VisualDLCallback(TrainerCallback):
    def __init__(self, folder):
        self._folder = folder
        self.vdl_writer = None

    def on_train_begin(self, args, state, control, **kwargs):
        from visualdl import LogWriter

        if state.is_world_process_zero:
            self.vdl_writer = LogWriter(logdir=str(self._folder))

    def on_log(self, args, state, control, logs=None, **kwargs):
        for tag, value in rewrite_logs(logs).items():
            if self.vdl_writer and isinstance(value, (int, float)):
                self.vdl_writer.add_scalar(tag, value, state.global_step)

    def on_train_end(self, args, state, control, **kwargs):
        if self.vdl_writer:
            self.vdl_writer.close()
            self.vdl_writer = None
