"""The other ways in which people spell the keys."""

from collections.abc import Collection

from dlc_matrix.matrix.positions import KeyPath

_ALIASES = {
    "pytorch": "torch",
    "tf": "tensorflow",
    "paddle": "paddlepaddle",
    "py": "python",
    "default": "defaults",
    "overrides": "override",
}


def usual_key(parents: KeyPath, key: str, verbatim: Collection[str]) -> str:
    """`parents` is already in the usual spelling."""
    keys = [part for part in parents if isinstance(part, str)]
    group = keys[-1] if keys else None
    if group in verbatim:
        return key
    plain = key.strip().lower().replace("_", "-")
    if group == "packages":
        return "torch" if plain == "pytorch" else key
    if group == "indexes":
        return "pytorch" if plain == "torch" else plain
    if plain == "default" and parents:  # a table's own key
        return plain
    # As in a GitHub workflow: python-version, cuda-version.
    plain = plain.removesuffix("-version")
    return _ALIASES.get(plain, plain)


def usual_path(path: KeyPath, verbatim: Collection[str]) -> KeyPath:
    usual: KeyPath = ()
    for part in path:
        usual = (*usual, usual_key(usual, part, verbatim) if isinstance(part, str) else part)
    return usual
