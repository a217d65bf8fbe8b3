"""Extractive question answering: windows over each context, answers from logits, and SQuAD v1.1's scores."""

import collections
import re
import string

import torch

LENGTH, STRIDE, LONGEST_ANSWER = 384, 128, 30

Example = collections.namedtuple("Example", "id question context answers start")
# `offsets` holds the characters of each token of the context, by the token's position.
Window = collections.namedtuple("Window", "example inputs offsets start end")


def examples(document):
    return [
        Example(
            qa["id"],
            qa["question"].strip(),
            paragraph["context"],
            [answer["text"] for answer in qa["answers"]],
            qa["answers"][0]["answer_start"],
        )
        for article in document["data"]
        for paragraph in article["paragraphs"]
        for qa in paragraph["qas"]
    ]


def windows(tokenizer, found, length=LENGTH, stride=STRIDE):
    """A window that lacks the answer points at its first token."""
    encoded = tokenizer(
        [example.question for example in found],
        [example.context for example in found],
        truncation="only_second",
        max_length=length,
        stride=stride,
        return_overflowing_tokens=True,
        return_offsets_mapping=True,
    )
    made = []
    for row, number in enumerate(encoded["overflow_to_sample_mapping"]):
        example, parts = found[number], encoded.sequence_ids(row)
        offsets = {n: span for n, span in enumerate(encoded["offset_mapping"][row]) if parts[n] == 1}
        first, last = example.start, example.start + len(example.answers[0])
        inside = [n for n, (begin, end) in offsets.items() if begin < last and end > first]
        whole = inside and offsets[inside[0]][0] <= first and offsets[inside[-1]][1] >= last
        inputs = {name: encoded[name][row] for name in tokenizer.model_input_names}
        made.append(Window(example, inputs, offsets, *((inside[0], inside[-1]) if whole else (0, 0))))
    return made


def batch(some, device):
    """Padded with 0, which is BERT's padding token too."""
    width = max(len(window.inputs["input_ids"]) for window in some)
    columns = {name: [window.inputs[name] for window in some] for name in some[0].inputs}
    return {
        name: torch.tensor([row + [0] * (width - len(row)) for row in rows], device=device)
        for name, rows in columns.items()
    }


def predict(model, all_windows, device):
    """For each question, the span of its context with the best sum of start and end logits."""
    best = {}
    model.eval()
    for first in range(0, len(all_windows), 16):
        some = all_windows[first : first + 16]
        with torch.no_grad():
            output = model(**batch(some, device))
        for window, starts, ends in zip(some, output.start_logits.float().cpu(), output.end_logits.float().cpu()):
            low, high = min(window.offsets), max(window.offsets) + 1
            sums = starts[low:high, None] + ends[None, low:high]
            sums[torch.ones_like(sums).triu().tril(LONGEST_ANSWER - 1) == 0] = -float("inf")
            start, end = (low + n for n in divmod(int(sums.argmax()), high - low))
            found = float(sums.max()), window.example.context[window.offsets[start][0] : window.offsets[end][1]]
            best[window.example.id] = max(found, best.get(window.example.id, found))
    return {question: answer for question, (_, answer) in best.items()}


def score(found, predictions):
    """In percent. A question with no prediction scores 0."""
    pairs = [(_words(predictions.get(one.id, "")), list(map(_words, one.answers))) for one in found]
    return {
        "exact_match": 100 * sum(said in answers for said, answers in pairs) / len(pairs),
        "f1": 100 * sum(max(_f1(said, answer) for answer in answers) for said, answers in pairs) / len(pairs),
    }


def _words(answer):
    bare = answer.lower().translate(str.maketrans("", "", string.punctuation))
    return re.sub(r"\b(a|an|the)\b", " ", bare).split()


def _f1(said, answer):
    shared = sum((collections.Counter(said) & collections.Counter(answer)).values())
    return shared and 2 * shared / (len(said) + len(answer))
