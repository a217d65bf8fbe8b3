"""Operations on constants and containers, any of whose items may be unknown. None of them calls a package's code."""

import ast
from typing import Any

from dlc_matrix.symbols.values import ALL_NAMES, UNKNOWN, Class, Function, Module, Namespace, Opaque, RaisedError

Scalar = str | int | bool | None
Container = list | tuple | dict  # type: ignore[type-arg]

# Longer results become unknown, so that no source can exhaust the memory.
_MAX_ITEMS = 20_000
_MAX_CHARACTERS = 20_000
_STRING_METHODS = frozenset(
    {"startswith", "endswith", "lower", "upper", "strip", "lstrip", "rstrip", "removeprefix", "removesuffix"}
    | {"split", "rsplit", "partition", "rpartition", "isupper", "islower"}
)


def limit_size(value: object) -> object:
    if isinstance(value, str):
        return value if len(value) <= _MAX_CHARACTERS else UNKNOWN
    return UNKNOWN if isinstance(value, Container) and len(value) > _MAX_ITEMS else value


def as_key(value: object) -> object:
    return value if isinstance(value, Scalar | Opaque) else UNKNOWN


def list_items(value: object) -> list[object]:
    """Return what iterating over the value gives."""
    if isinstance(value, Namespace):
        return [ALL_NAMES]
    return list(value) if isinstance(value, Container) and len(value) <= _MAX_ITEMS else [UNKNOWN]


def is_open(container: Container) -> bool:
    return UNKNOWN in container or ALL_NAMES in container


def is_true(value: object) -> bool | None:
    if isinstance(value, Container):
        return None if value and all(isinstance(item, Opaque) for item in value) else bool(value)
    if isinstance(value, Module | Function | Class):
        return True
    return bool(value) if isinstance(value, Scalar) else None


def contains(container: object, item: object) -> bool | None:
    if isinstance(container, Namespace) and isinstance(item, str):
        return container.module.get_global(item).found
    if isinstance(container, str) and isinstance(item, str):
        return item in container
    if not (isinstance(container, Container) and isinstance(item, Scalar)):
        return None
    return item in container or (None if is_open(container) else False)


def compare(operator: ast.cmpop, left: object, right: object) -> object:
    result = None
    if isinstance(operator, ast.In | ast.NotIn):
        result = contains(right, left)
    elif isinstance(operator, ast.Eq | ast.NotEq | ast.Is | ast.IsNot):
        if isinstance(left, Scalar) and isinstance(right, Scalar):
            result = left == right
        elif right is None and not isinstance(left, Opaque):
            result = False
    if result is None:
        return UNKNOWN
    return result != isinstance(operator, ast.NotIn | ast.NotEq | ast.IsNot)


def combine(operator: ast.operator, left: object, right: object) -> object:
    if isinstance(operator, ast.Add) and isinstance(left, str) and isinstance(right, str):
        return limit_size(left + right)
    if isinstance(left, dict) and isinstance(operator, ast.BitOr):
        return left | as_dictionary(right)
    if not (isinstance(left, Container) or isinstance(right, Container)):
        return UNKNOWN
    if isinstance(operator, ast.Add | ast.BitOr):
        return limit_size([*list_items(left), *list_items(right)])
    if isinstance(operator, ast.Sub):
        removed = set(map(as_key, list_items(right)))
        return [item for item in list_items(left) if not isinstance(item, Scalar) or item not in removed]
    return UNKNOWN


def as_dictionary(value: object) -> dict[object, object]:
    if isinstance(value, dict):
        return dict(value)
    pairs = (item if isinstance(item, tuple) and len(item) == 2 else (UNKNOWN, UNKNOWN) for item in list_items(value))
    return {as_key(key): item for key, item in pairs}


def get_item(container: object, key: object) -> object:
    if isinstance(container, Namespace | dict):
        if contains(container, key) is False:
            raise RaisedError("KeyError")
        if isinstance(container, dict):
            return container.get(key, UNKNOWN) if isinstance(key, Scalar) else UNKNOWN
        return container.module.get_global(key).load() if isinstance(key, str) else UNKNOWN
    if isinstance(container, list | tuple | str) and isinstance(key, int) and -len(container) <= key < len(container):
        return container[key]
    return UNKNOWN


def call_method(target: object, name: str, arguments: list[object], keywords: dict[str, object]) -> object:
    if isinstance(target, str):
        return _call_string_method(target, name, arguments)
    if isinstance(target, Namespace):
        if name in ("update", "setdefault"):
            return _call_dictionary_method(target.written, name, arguments, keywords)
        return [ALL_NAMES] if name == "keys" else UNKNOWN
    if isinstance(target, dict):
        return _call_dictionary_method(target, name, arguments, keywords)
    return _call_list_method(target, name, arguments) if isinstance(target, list) else UNKNOWN


def _call_string_method(target: str, name: str, arguments: list[Any]) -> object:
    flat = [item for argument in arguments for item in (argument if isinstance(argument, tuple) else [argument])]
    if name not in _STRING_METHODS or not all(isinstance(item, Scalar) for item in flat):
        return UNKNOWN
    try:
        return getattr(target, name)(*arguments)
    except (TypeError, ValueError, OverflowError):
        return UNKNOWN


def _call_list_method(target: list[object], name: str, arguments: list[object]) -> object:
    """Sets are held as lists, too."""
    match name, arguments:
        case "append" | "add" | "insert", [*_, item]:
            target.append(item)
        case "extend" | "update", [items] if len(target) <= _MAX_ITEMS:
            target.extend(list_items(items))
        case "remove" | "discard", [str(item)] if item in target:
            target.remove(item)
        case "copy" | "union", _:
            return limit_size([item for items in (target, *arguments) for item in list_items(items)])
    return UNKNOWN


def _call_dictionary_method(
    target: dict[object, object], name: str, arguments: list[object], keywords: dict[str, object]
) -> object:
    match name, arguments:
        case "keys", []:
            return list(target)
        case "values", []:
            return list(target.values())
        case "items", []:
            return list(target.items())
        case "copy", []:
            return dict(target)
        case "get" | "pop", [key, *default]:
            return next(iter(default), None) if contains(target, key) is False else get_item(target, key)
        case "setdefault", [key, value]:
            return target.setdefault(as_key(key), value)
        case "update", _:
            for mapping in (*arguments, keywords):
                target.update(as_dictionary(mapping))
    return UNKNOWN
