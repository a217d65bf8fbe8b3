"""What the two frameworks' text-classification scripts share: their arguments, data and reports."""

import argparse
import os
from pathlib import Path

import numpy as np

from kit.text import LABELS, read_rows, write_rows


def parse_arguments():
    def flag(text):  # the toolkit passes "False", which `bool` would take for true
        return {"True": True, "False": False}[text]

    parser = argparse.ArgumentParser(allow_abbrev=False)
    add = parser.add_argument
    add("--task_name", choices=["mnli"], required=True)
    add("--model_name_or_path", default=os.environ.get("SM_CHANNEL_MODEL"))
    add("--output_dir", default=os.environ["SM_MODEL_DIR"])
    add("--learning_rate", type=float, default=5e-5)
    add("--max_seq_length", type=int, default=128)
    for name in ("per_device_train_batch_size", "per_device_eval_batch_size", "max_steps", "save_steps"):
        add(f"--{name}", type=int, required=True)
    for name in ("do_train", "do_eval", "do_predict", "overwrite_output_dir", "from_scratch"):
        add(f"--{name}", type=flag, default=False)
    arguments = parser.parse_args()
    if not arguments.overwrite_output_dir and any(Path(arguments.output_dir).glob("*")):
        parser.error("output_dir is not empty; set overwrite_output_dir")
    return arguments


def channel(name):
    return [row for path in sorted(Path(os.environ[f"SM_CHANNEL_{name.upper()}"]).iterdir()) for row in read_rows(path)]


def encoded(tokenizer, rows, length, **options):
    pairs = [row["premise"] for row in rows], [row["hypothesis"] for row in rows]
    return tokenizer(*pairs, truncation=True, max_length=length, **options), [
        LABELS.index(row["label"]) for row in rows
    ]


def probabilities(logits):
    exponentials = np.exp(logits - logits.max(-1, keepdims=True))
    return exponentials / exponentials.sum(-1, keepdims=True)


def write_predictions(logits):
    rows = [{"label": LABELS[row.argmax()], "probabilities": row.tolist()} for row in probabilities(logits)]
    write_rows(Path(os.environ["SM_OUTPUT_DATA_DIR"], "predictions.jsonl"), rows)


def report(**values):
    """Printed by the script, since each release of transformers prints them another way."""
    print("".join(f"\n{name} = {value}" for name, value in values.items() if value is not None), flush=True)
