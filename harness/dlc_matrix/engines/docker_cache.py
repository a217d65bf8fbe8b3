"""Finds the entries of BuildKit's cache that belong to certain builds."""

import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any

Record = Mapping[str, Any]


def select_records(records: Sequence[Record], step: re.Pattern[str]) -> list[str]:
    """Return the ids of the unused entries for the matching steps, of their parents, and of their build contexts."""
    # The engine's key really begins with a space. Before version 23, an entry has a single "Parent".
    parents = {
        record["ID"]: record.get(" Parents") or record.get("Parents") or [record.get("Parent")] for record in records
    }
    matching = [record for record in records if step.search(record["Description"])]
    pending = [record["ID"] for record in matching if not record["InUse"]]
    # The parent entries hold on to the layers. BuildKit refuses to prune those that another build depends on.
    found: dict[str, None] = {}
    while pending:
        record_id = pending.pop()
        if record_id in parents and record_id not in found:
            found[record_id] = None
            pending += parents[record_id]
    others = [record for record in records if record["Type"] == "regular" and record["ID"] not in found]
    contexts = [
        record["ID"]
        for record in records
        if _is_single_use_context(record) and _spans_any(record, matching) and not _spans_any(record, others)
    ]
    return [*found, *contexts]


def _is_single_use_context(record: Record) -> bool:
    return record["Type"] == "source.local" and record["UsageCount"] == 1 and not record["InUse"]


def _spans_any(context: Record, steps: Sequence[Record]) -> bool:
    """Return whether any of the steps ran while the context was held.

    Nothing else links a context to its build. A context is therefore left alone if another build ran at the same time.
    """
    start, end = (datetime.fromisoformat(context[key] or context["CreatedAt"]) for key in ("CreatedAt", "LastUsedAt"))
    return any(start <= datetime.fromisoformat(step["CreatedAt"]) <= end for step in steps)
