"""A matrix key is declared once, and its parser, default, schema and help follow from that declaration."""

import re
import tomllib
from dataclasses import dataclass, field
from typing import Annotated

import pytest

from dlc_matrix.errors import MatrixError
from dlc_matrix.matrix import values
from dlc_matrix.matrix.axes import AXES, AXIS_GROUPS
from dlc_matrix.matrix.document import Document
from dlc_matrix.matrix.keys import TableKey, ValueKey, declared_keys, field_name, find_verbatim_tables, merge_settings
from dlc_matrix.matrix.kubernetes import Kubernetes
from dlc_matrix.matrix.settings import SETTINGS, Settings
from dlc_matrix.matrix.slurm import Slurm


@dataclass(frozen=True)
class Queue:
    name: Annotated[str, ValueKey(values.parse_text, help="The queue's name.")] = "batch"
    max_waits: Annotated[int, ValueKey(values.parse_count, help="How many times to wait.")] = 3
    tags: Annotated[dict, ValueKey(dict, verbatim=True, help="Tags for the job.")] = field(default_factory=dict)


@dataclass(frozen=True)
class WithQueue:
    queue: Annotated[Queue, TableKey(Queue, example='{ name = "gpu" }', help="The queue.")] = Queue()


def apply_section(settings, text):
    keys = declared_keys(WithQueue)
    document = Document("matrix.toml", text.encode(), verbatim=set(find_verbatim_tables(keys)))
    parsed = {name: keys[name].read(raw, (name,), document) for name, raw in document.values.items()}
    document.raise_errors()
    return merge_settings(settings, parsed)


def test_a_new_table_is_parsed_and_merged_key_by_key():
    settings = apply_section(WithQueue(), 'queue = { name = "gpu", tags = { Team_Name = "ml" } }')
    assert apply_section(settings, "queue.max_waits = 5").queue == Queue("gpu", 5, {"Team_Name": "ml"})


def test_a_new_table_reports_every_error_with_its_line():
    with pytest.raises(MatrixError, match=r'(?s)matrix.toml:2: nme: .*"name".*matrix.toml:3: max-waits: expected'):
        apply_section(WithQueue(), '[queue]\nnme = "gpu"\nmax-waits = "many"')


def test_a_plain_default_is_documented_from_the_field():
    assert [key.default_help for key in declared_keys(Queue).values()] == ['`"batch"`', "`3`", ""]


@pytest.mark.parametrize("settings_class", [Settings, Kubernetes])
def test_each_documented_default_parses_to_the_real_default(settings_class):
    literals = {
        name: tomllib.loads(f"value = {match[1]}")["value"]
        for name, key in declared_keys(settings_class).items()
        if (match := re.fullmatch(r"`([^`]+)`", key.default_help))
    }
    assert literals
    for name, literal in literals.items():
        assert declared_keys(settings_class)[name].parse(literal) == getattr(settings_class(), field_name(name))


def test_the_help_of_every_key_is_a_sentence():
    keys = {**AXES, **AXIS_GROUPS, **SETTINGS, **declared_keys(Kubernetes), **declared_keys(Slurm)}
    assert [name for name, key in keys.items() if not re.fullmatch(r"\[?[A-Z].*\.", key.help)] == []
