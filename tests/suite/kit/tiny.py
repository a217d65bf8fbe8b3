"""The task's model, in torch."""

import task
import torch
from transformers import BertForSequenceClassification, set_seed


def classifier(seed=0):
    set_seed(seed)
    return BertForSequenceClassification(task.config())


def batch(rows, device):
    return {key: torch.tensor([row[key] for row in rows], device=device) for key in rows[0]}


def logits(model, rows):
    with torch.no_grad():
        return model.eval()(**batch(rows, model.device)).logits.cpu()
