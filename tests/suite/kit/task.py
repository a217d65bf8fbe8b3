"""A model's shape and a task, small enough for any cell and with nothing to download."""

import random

from transformers import BertConfig

VOCABULARY = 64
LENGTH = 16


def config():
    return BertConfig(
        vocab_size=VOCABULARY,
        hidden_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=64,
        max_position_embeddings=LENGTH,
        hidden_dropout_prob=0.0,
        attention_probs_dropout_prob=0.0,
        num_labels=2,
        # BERT's 0.02 is for wide models. This one would stall and then leap, at a step that rounding decides.
        initializer_range=0.1,
    )


def examples(count, seed):
    """Each sequence draws most of its tokens from one half of the vocabulary, and its label says which."""
    generator = random.Random(seed)
    half = VOCABULARY // 2

    def token(label):
        stray = generator.random() < 0.15
        return generator.randrange(1, half) + half * (label ^ stray)

    return [{"input_ids": [token(n % 2) for _ in range(LENGTH)], "labels": n % 2} for n in range(count)]
