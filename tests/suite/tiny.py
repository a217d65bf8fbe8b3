"""A model and a task small enough for any cell, and with nothing to download."""

import torch
from transformers import BertConfig, BertForSequenceClassification, set_seed

VOCABULARY = 64
LENGTH = 16


def classifier(seed=0):
    set_seed(seed)
    config = BertConfig(
        vocab_size=VOCABULARY,
        hidden_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=64,
        max_position_embeddings=LENGTH,
        hidden_dropout_prob=0.0,
        attention_probs_dropout_prob=0.0,
        num_labels=2,
    )
    return BertForSequenceClassification(config)


def examples(count, seed):
    """Each sequence draws most of its tokens from one half of the vocabulary, and its label says which."""
    generator = torch.Generator().manual_seed(seed)
    labels = torch.arange(count) % 2
    strays = (torch.rand(count, LENGTH, generator=generator) < 0.15).long()
    halves = (labels[:, None] + strays) % 2
    half = VOCABULARY // 2
    tokens = torch.randint(1, half, (count, LENGTH), generator=generator) + halves * half
    return [{"input_ids": row.tolist(), "labels": int(labels[n])} for n, row in enumerate(tokens)]


def batch(rows, device):
    return {key: torch.tensor([row[key] for row in rows], device=device) for key in rows[0]}


def logits(model, rows):
    with torch.no_grad():
        return model.eval()(**batch(rows, model.device)).logits.cpu()
