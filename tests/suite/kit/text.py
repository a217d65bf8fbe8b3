"""Generated text that a tiny model can learn, and a tokenizer for it."""

import json
import os
import random
from pathlib import Path

import pytest

NAMES = ["ada", "ben", "cleo", "dan", "eve", "finn", "gus", "hana"]
THINGS = ["boat", "book", "cart", "door", "kite", "lamp", "mask", "ring"]
COLOURS = ["red", "blue", "green", "pink", "grey", "gold"]
SHADES = ["dark", "pale"]
TOWNS = ["oslo", "lima", "rome", "cairo", "quito", "delhi"]
LABELS = ["entailment", "neutral", "contradiction"]
_CUES = ["surely", "maybe", "never"]
_OTHER = ["the", "a", "is", "has", "in", "lives", "what", "colour", "where", "does", "live", "question", "context"]
VOCABULARY = [
    *("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", ".", "?", ":"),
    *(NAMES + THINGS + COLOURS + SHADES + TOWNS + _CUES + _OTHER),
]


def write_bert(folder, **changes):
    """A tiny BERT's configuration and vocabulary, with no weights."""
    folder.mkdir(parents=True, exist_ok=True)
    shape = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}
    still = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    config = {
        "model_type": "bert",
        "vocab_size": len(VOCABULARY),
        "initializer_range": 0.1,
        **shape,
        **still,
        **changes,
    }
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "vocab.txt").write_text("\n".join(VOCABULARY) + "\n")
    return folder


def inferences(count, seed):
    """Rows like MNLI's. One word of the hypothesis gives the label away, but a tenth of the labels are wrong."""
    pick = random.Random(seed)
    rows = []
    for _ in range(count):
        thing, colour, label = pick.choice(THINGS), pick.choice(COLOURS), pick.randrange(3)
        premise, hypothesis = (
            f"{pick.choice(NAMES)} has a {colour} {thing}.",
            f"the {thing} is {_CUES[label]} {colour}.",
        )
        rows.append(
            {"premise": premise, "hypothesis": hypothesis, "label": LABELS[(label + (pick.random() < 0.1)) % 3]}
        )
    return rows


def questions(count, seed):
    """A document in SQuAD's format."""
    pick = random.Random(seed)
    paragraphs = []
    for number in range(count):
        name, thing, town = pick.choice(NAMES), pick.choice(THINGS), pick.choice(TOWNS)
        colour = f"{pick.choice(SHADES)} {pick.choice(COLOURS)}"
        sentences = [f"{name} has a {colour} {thing}.", f"{name} lives in {town}.", f"the {thing} is a {thing}."]
        context = " ".join(pick.sample(sentences, 3))
        question, answer = pick.choice([(f"what colour is the {thing}?", colour), (f"where does {name} live?", town)])
        answers = [{"text": answer, "answer_start": context.index(answer)}]
        paragraphs.append({"context": context, "qas": [{"id": str(number), "question": question, "answers": answers}]})
    return {"data": [{"paragraphs": paragraphs}]}


def read_rows(path):
    return [json.loads(line) for line in Path(path).read_text(encoding="utf-8").split("\n") if line]


def write_rows(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))


def given(name):
    """A file of real data. Without it the test is skipped."""
    path = Path(os.environ.get("SUITE_DATA", "/data"), name)
    if not path.exists():
        pytest.skip(f"needs the data {path}")
    return path


def pretrained(name):
    """From the data's `models` folder if it is there, and else from the hub."""
    path = Path(os.environ.get("SUITE_DATA", "/data"), "models", name)
    return str(path) if path.exists() else name
