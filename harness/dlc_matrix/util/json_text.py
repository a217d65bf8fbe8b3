"""Formats large JSON documents. With `indent`, the `json` module uses an encoder that is several times slower."""

import json

import msgspec


def format_json(document: object, *, allow_nan: bool = True) -> str:
    """Return indented JSON with a final newline."""
    try:
        return msgspec.json.format(json.dumps(document, allow_nan=allow_nan)) + "\n"
    except msgspec.DecodeError:  # msgspec rejects NaN and lone surrogates
        return json.dumps(document, indent=2) + "\n"
