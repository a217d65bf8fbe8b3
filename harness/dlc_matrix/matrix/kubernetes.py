"""The `kubernetes` table, which holds the settings of a cell's Job."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Annotated, TypeVar

from dlc_matrix.matrix import values
from dlc_matrix.matrix.document import InvalidValueError
from dlc_matrix.matrix.keys import (
    SCALAR,
    SCALAR_OR_BOOLEAN,
    STRING,
    ValueKey,
    list_schema,
    mapping_schema,
    table_schema,
)

T = TypeVar("T")

# Labels and annotations with this prefix are reserved for dlc-matrix.
RESERVED_PREFIX = "dlc-matrix/"

_NAME = r"[a-z0-9](?:[a-z0-9.-]{0,251}[a-z0-9])?"
_LABEL_PART = r"[A-Za-z0-9](?:[\w.-]{0,61}[A-Za-z0-9])?"
_LABEL_KEY = rf"(?:{_NAME}/)?{_LABEL_PART}"
_TAINT_EFFECTS = ("NoSchedule", "PreferNoSchedule", "NoExecute")
_RESOURCES = ("cpu", "memory", "ephemeral-storage")

_LABELS_SCHEMA = mapping_schema(SCALAR_OR_BOOLEAN)
_RESOURCES_SCHEMA = table_schema(dict.fromkeys(_RESOURCES, SCALAR))

_parse_label_key = values.pattern_parser(_LABEL_KEY, 'a label\'s name, such as "example.com/team"')
_parse_label_value = values.pattern_parser(f"(?:{_LABEL_PART})?", "a label's value: up to 63 letters, digits and -_.")
_parse_cores = values.pattern_parser(r"\d+m|\d+(\.\d+)?", 'a number of cores, such as 4 or "500m"')


@dataclass(frozen=True)
class Volume:
    claim: str
    target: str
    read_only: bool


def normalize_gpu_model(model: str) -> str:
    """Normalise the name of a GPU model, so that "a100-80gb" and "A100 80GB" are equal."""
    return " ".join(re.split(r"[\s_-]+", model.strip().upper()))


def _name_parser(kind: str) -> Callable[[object], str]:
    return values.pattern_parser(_NAME, f"the name of {kind}, in lower case")


def _list_parser(parse_item: Callable[[object], T]) -> Callable[[object], tuple[T, ...]]:
    return lambda value: tuple(map(parse_item, values.as_list(value)))


def _labels_parser(parse_value: Callable[[object], str]) -> Callable[[object], dict[str, str]]:
    def parse(value: object) -> dict[str, str]:
        labels = {}
        for key, item in values.parse_table(value, '{ "example.com/team" = "ml" }').items():
            if isinstance(item, dict):
                raise InvalidValueError(f'"{key}" is read as a table; put quotes around a name that has dots')
            if key.startswith(RESERVED_PREFIX):
                raise InvalidValueError(f'"{key}" starts with {RESERVED_PREFIX}, which is reserved; rename it')
            labels[_parse_label_key(key)] = parse_value(str(item).lower() if isinstance(item, bool) else item)
        return labels

    return parse


def _parse_gpu_models(value: object) -> dict[str, tuple[str, str]]:
    example = '"nvidia.com/gpu.product=Tesla-T4"'
    parse_label = values.pattern_parser(
        f"{_LABEL_KEY}={_LABEL_PART}", f"a node's label with its value, such as {example}"
    )
    models = {}
    for model, text in values.parse_table(value, f"{{ T4 = {example} }}").items():
        label, _, label_value = parse_label(text).partition("=")
        models[normalize_gpu_model(model)] = (label, label_value)
    return models


def _parse_toleration(value: object) -> dict[str, str]:
    """Parse a taint in the syntax of `kubectl taint`, and return the toleration for it."""
    effects = ", ".join(_TAINT_EFFECTS)
    what = f'a taint such as "key", "key=value" or "key=value:EFFECT", where EFFECT is one of {effects}'
    pattern = rf"({_LABEL_KEY})(?:=({_LABEL_PART}))?(?::({'|'.join(_TAINT_EFFECTS)}))?"
    match = re.fullmatch(pattern, values.parse_scalar(value, what).strip())
    if not match:
        raise values.mismatch_error(what, value)
    parts = {"key": match[1], "operator": "Equal" if match[2] else "Exists", "value": match[2], "effect": match[3]}
    return {name: part for name, part in parts.items() if part}


def _parse_volume(value: object) -> Volume:
    what = '"claim:/cell-path", with ":ro" at the end for read-only'
    match = re.fullmatch(rf"({_NAME}):(/[^:]*[^:/])/?(:r[ow])?", values.parse_scalar(value, what).strip())
    if not match:
        raise values.mismatch_error(what, value)
    return Volume(claim=match[1], target=match[2], read_only=match[3] == ":ro")


def _parse_resources(value: object) -> dict[str, str]:
    if isinstance(value, dict) and any("gpu" in key for key in value):
        raise InvalidValueError("GPUs cannot be requested here; set gpus outside the kubernetes table")
    table = values.parse_table(value, '{ cpu = 4, memory = "16g" }', _RESOURCES)
    # Sizes are converted to bytes, because Kubernetes reads "512m" as half a byte and rejects "16g".
    return {
        name: _parse_cores(amount) if name == "cpu" else str(values.parse_size(amount))
        for name, amount in table.items()
    }


@dataclass(frozen=True)
class Kubernetes:
    """Each field declares the key of the same name, with dashes for its underscores."""

    namespace: Annotated[
        str | None,
        ValueKey(
            values.pattern_parser(r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?", "a namespace's name"),
            schema=STRING,
            default_help="kubectl's current namespace",
            help="The namespace in which the Jobs are created.",
        ),
    ] = None
    labels: Annotated[
        Mapping[str, str],
        ValueKey(
            _labels_parser(_parse_label_value),
            schema=_LABELS_SCHEMA,
            verbatim=True,
            help="Labels for the Job and its pod, for example to select a queue.",
        ),
    ] = field(default_factory=dict)
    annotations: Annotated[
        Mapping[str, str],
        ValueKey(
            _labels_parser(lambda value: values.parse_scalar(value, "text")),
            schema=_LABELS_SCHEMA,
            verbatim=True,
            help="Annotations for the Job and its pod.",
        ),
    ] = field(default_factory=dict)
    node_selector: Annotated[
        Mapping[str, str],
        ValueKey(
            _labels_parser(_parse_label_value),
            schema=_LABELS_SCHEMA,
            verbatim=True,
            help="Labels that the node must have. The node's architecture always follows `platform`.",
        ),
    ] = field(default_factory=dict)
    # This maps the normalised name of a GPU model to a node label and its value.
    gpu_models: Annotated[
        Mapping[str, tuple[str, str]],
        ValueKey(
            _parse_gpu_models,
            schema=_LABELS_SCHEMA,
            help="The node label that selects each `gpu-model`, such as "
            '`{ T4 = "cloud.google.com/gke-accelerator=nvidia-tesla-t4" }`.',
        ),
    ] = field(default_factory=dict)
    tolerations: Annotated[
        tuple[Mapping[str, str], ...],
        ValueKey(
            _list_parser(_parse_toleration),
            schema=list_schema(STRING),
            help='Taints to tolerate, each as `"key"`, `"key=value"` or `"key=value:NoSchedule"`. '
            "A cell with GPUs always tolerates `nvidia.com/gpu`.",
        ),
    ] = ()
    runtime_class: Annotated[
        str | None, ValueKey(_name_parser("a RuntimeClass"), schema=STRING, help="The pod's RuntimeClass.")
    ] = None
    priority_class: Annotated[
        str | None, ValueKey(_name_parser("a PriorityClass"), schema=STRING, help="The pod's PriorityClass.")
    ] = None
    service_account: Annotated[
        str | None,
        ValueKey(
            _name_parser("a ServiceAccount"),
            schema=STRING,
            help="The pod's ServiceAccount. If you set none, the tests get no token for the cluster.",
        ),
    ] = None
    pull_secrets: Annotated[
        tuple[str, ...],
        ValueKey(
            _list_parser(_name_parser("a Secret")),
            schema=list_schema(STRING),
            help="The Secrets that hold the credentials with which nodes pull from `registry`.",
        ),
    ] = ()
    cache: Annotated[
        str | None,
        ValueKey(
            _name_parser("a PersistentVolumeClaim"),
            schema=STRING,
            help="A PersistentVolumeClaim that caches models and compiled extensions. "
            "It must be `ReadWriteMany` if cells run on several nodes.",
        ),
    ] = None
    volumes: Annotated[
        tuple[Volume, ...],
        ValueKey(
            _list_parser(_parse_volume),
            schema=list_schema(STRING),
            help='More PersistentVolumeClaims to mount, each as `"claim:/cell-path"`. Add `:ro` for read-only.',
        ),
    ] = ()
    requests: Annotated[
        Mapping[str, str],
        ValueKey(
            _parse_resources,
            schema=_RESOURCES_SCHEMA,
            help="The `cpu`, `memory` and `ephemeral-storage` that the cell reserves on its node, "
            'such as `{ cpu = 4, memory = "16g" }`.',
        ),
    ] = field(default_factory=dict)
    limits: Annotated[
        Mapping[str, str],
        ValueKey(
            _parse_resources,
            schema=_RESOURCES_SCHEMA,
            help="The most `cpu`, `memory` and `ephemeral-storage` that the cell may use. "
            "The cell's own `memory` setting also sets the memory limit.",
        ),
    ] = field(default_factory=dict)
    queue_timeout: Annotated[
        float,
        ValueKey(
            values.parse_duration,
            schema=STRING,
            default_help='`"1h"`',
            help="How long a cell waits for a node. The time is reset while another cell of the run has a node.",
        ),
    ] = 3600.0
    start_timeout: Annotated[
        float,
        ValueKey(
            values.parse_duration,
            schema=STRING,
            default_help='`"30m"`',
            help="How long the node may take to pull the image and start the container.",
        ),
    ] = 1800.0
