"""Training arguments that evaluate and save by fractions of an epoch."""

import math
import os
import random
import warnings
from dataclasses import dataclass, field
from fractions import Fraction

from transformers import Seq2SeqTrainingArguments

from kit import compat


def _option(default, text):
    return field(default=default, metadata={"help": text})


@dataclass
class TrainingOverridesArguments(Seq2SeqTrainingArguments):
    eval_steps_override: float = _option(0.0, "Evaluate after this fraction of an epoch; 0 is off.")
    save_steps_override: float = _option(0.0, "Save after this fraction of an epoch; 0 is off.")
    eval_fraction: float = _option(1.0, "The share of the evaluation set to use or, from 2, the count.")
    use_auth_token: bool = _option(False, "Log in to the hub, with AUTH_TOKEN if that is set.")
    fp16_padding: bool = _option(False, "Pad batches to a multiple of 8, for fp16.")

    def __post_init__(self):
        super().__post_init__()
        evaluate, save = self.eval_steps_override, self.save_steps_override
        if min(evaluate, save) < 0 or bool(evaluate) != bool(save):
            raise ValueError("set eval_steps_override and save_steps_override together, both above 0")
        if evaluate and {compat.evaluation_strategy(self), self.save_strategy.value} != {"steps"}:
            raise ValueError('the overrides need "steps" as the evaluation and save strategy')
        if evaluate and (save < evaluate or abs(save / evaluate - round(save / evaluate)) > 1e-5):
            raise ValueError("save_steps_override must be a multiple of eval_steps_override")
        if self.eval_fraction <= 0 or (self.eval_fraction > 1 and self.eval_fraction % 1):
            raise ValueError("eval_fraction is a share in (0, 1], or a whole number from 2")

    @property
    def auth_token(self):
        """For `from_pretrained`. No field holds it, since `Trainer` logs and saves the fields."""
        return self.use_auth_token and (os.environ.get("AUTH_TOKEN") or True)

    @property
    def pad_to_multiple_of(self):
        return 8 if self.fp16_padding else None

    @property
    def effective_batch_size(self):
        devices = max(1, self.n_gpu) * self.world_size
        return self.per_device_train_batch_size * self.gradient_accumulation_steps * devices

    def eval_subset(self, rows):
        count = self.eval_fraction if self.eval_fraction > 1 else max(1, _exact(self.eval_fraction) * len(rows))
        return [rows[n] for n in sorted(random.Random(0).sample(range(len(rows)), min(int(count), len(rows))))]

    def apply_overrides(self, dataset_size):
        if self.eval_steps_override:
            epoch = Fraction(dataset_size, self.effective_batch_size)
            self.eval_steps = _steps("eval_steps", epoch * _exact(self.eval_steps_override), int(self.logging_steps))
            self.save_steps = _steps("save_steps", epoch * _exact(self.save_steps_override), self.eval_steps)


def _exact(fraction):
    """As floats, 0.29 of 100 steps would be 28."""
    return Fraction(fraction).limit_denominator(10**6)


def _steps(name, wanted, unit):
    steps = max(1, math.ceil(int(wanted) / unit)) * unit
    if steps != int(wanted):
        warnings.warn(f"{name} is raised from {int(wanted)} to {steps}, a multiple of {unit}", stacklevel=3)
    return steps
