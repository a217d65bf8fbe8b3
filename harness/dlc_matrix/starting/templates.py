"""The files that `init` can write besides the matrix: a GitHub workflow with its action, and a tox environment."""

import json
import re
import shlex
import tomllib
from importlib import metadata
from pathlib import Path
from typing import Any

from dlc_matrix import __version__
from dlc_matrix.errors import UsageError
from dlc_matrix.host.network import mask_logins
from dlc_matrix.projects.files import get_table, read_text

ACTION = ".github/actions/dlc-matrix"


def render_github_files(matrix: Path) -> dict[Path, str]:
    """Return the workflow and the action by path.

    The action is copied, so the workflow depends on no other repository.
    """
    matrix = matrix.absolute()
    top = next((directory for directory in matrix.parents if (directory / ".git").exists()), matrix.parent)
    settings = {"MATRIX_FILE": matrix.relative_to(top).as_posix(), "DLC_MATRIX": get_own_requirement()}
    if any("${{" in value for value in settings.values()):
        raise UsageError(f"GitHub would read a part of {matrix} as an expression; rename it")
    workflow = _read_template(".github/workflows/matrix.yml").replace("uses: ./ ", f"uses: ./{ACTION} ")
    workflow = re.sub(
        rf"^(  ({'|'.join(settings)}): ).*", lambda line: line[1] + json.dumps(settings[line[2]]), workflow, flags=re.M
    )
    return {
        top / f".github/workflows/{matrix.stem}.yml": workflow,
        top / ACTION / "action.yml": _read_template("action.yml"),
    }


def _read_template(path: str) -> str:
    packaged = Path(__file__).with_name("github_files") / Path(path).name
    # A wheel has these files next to this module. In a checkout, they are the project's own workflow and action.
    return (packaged if packaged.exists() else Path(__file__).parents[3] / path).read_text(encoding="utf-8")


def get_own_requirement() -> str:
    """Return the requirement that installs this copy of dlc-matrix, which may not come from an index."""
    origin = json.loads(metadata.distribution("dlc-matrix").read_text("direct_url.json") or "{}")
    if not origin:
        return f"dlc-matrix>={__version__}"
    # Credentials are removed, but an ssh URL needs a user name.
    user = "git@" if origin["url"].startswith("ssh") else ""
    url = mask_logins(origin["url"]).replace("****@", user)
    if git := origin.get("vcs_info"):
        return f"dlc-matrix @ git+{url}@{git['commit_id']}"
    return f"dlc-matrix @ {url}"


_DESCRIPTION = "run the matrix; arguments go to `dlc-matrix run`"
_COMMENT = "# It reads the caller's Docker, GPU and index settings, and needs time to clean up after Ctrl-C."


def add_to_tox(root: Path, matrix: str) -> str:
    """Append the environment to the file that tox reads, and say what was done. Existing lines never change."""
    path = _find_tox_file(root)
    before = read_text(root, path) if path.exists() else ""
    command = ["dlc-matrix", "run", *([] if matrix == "matrix.toml" else ["-f", matrix])]
    separator = ""
    if before:
        separator = "\n" if before.endswith("\n") else "\n\n"
    if path.suffix != ".toml":
        exists, environment = "[testenv:matrix]" in before, _render_ini(command)
    else:
        keys = ("tool", "tox") if path.name == "pyproject.toml" else ()
        settings = get_table(tomllib.loads(before), *keys)
        if legacy := settings.get("legacy_tox_ini"):
            if "[testenv:matrix]" in legacy:
                return f"{path.name} has a matrix environment already"
            return f"to run the matrix with tox, add this to legacy_tox_ini in {path.name}:\n\n{_render_ini(command)}"
        exists, environment = "matrix" in get_table(settings, "env"), _render_toml(keys, command)
        # This happens if `env` is an inline table.
        if not exists and _parse_toml(before + separator + environment) is None:
            return f"to run the matrix with tox, add this environment to {path.name}:\n\n{environment}"
    if exists:
        return f"{path.name} has a matrix environment already"
    raw = path.read_bytes() if before else b""
    if b"\0" in raw:  # The file is UTF-16, which tox cannot read either.
        return f"save {path.name} as UTF-8 and add this to it:\n\n{environment}"
    with path.open("a", encoding="utf-8", newline="\r\n" if b"\r\n" in raw else "\n") as stream:
        stream.write(separator + environment)
    return f"{'added the environment `matrix` to' if before else 'wrote'} {path.name}"


def _find_tox_file(root: Path) -> Path:
    """Return the file that tox reads, or would read."""
    marks = {"tox.ini": "", "setup.cfg": r"\[tox:tox\]", "pyproject.toml": r"\[+tool\.tox\b", "tox.toml": ""}
    paths = (root / name for name, mark in marks.items() if _contains(root, root / name, mark))
    return next(paths, root / "tox.ini")


def _contains(root: Path, path: Path, pattern: str) -> bool:
    return path.is_file() and bool(re.search(rf"^\s*{pattern}", read_text(root, path), re.MULTILINE))


def _parse_toml(text: str) -> dict[str, Any] | None:
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError:
        return None


def _render_ini(command: list[str]) -> str:
    return (
        "[testenv:matrix]\n"
        f"description = {_DESCRIPTION}\n"
        "skip_install = true\n"
        f"deps = {get_own_requirement()}\n"
        f"{_COMMENT}\n"
        "pass_env = *\n"
        "interrupt_timeout = 6\n"
        "terminate_timeout = 1\n"
        f"commands = {shlex.join(command)} {{posargs}}\n"
    )


def _render_toml(keys: tuple[str, ...], command: list[str]) -> str:
    words = ", ".join(json.dumps(word, ensure_ascii=False) for word in command)
    return (
        f"[{'.'.join([*keys, 'env', 'matrix'])}]\n"
        f'description = "{_DESCRIPTION}"\n'
        "skip_install = true\n"
        f"deps = [{json.dumps(get_own_requirement(), ensure_ascii=False)}]\n"
        f"{_COMMENT}\n"
        'pass_env = ["*"]\n'
        "interrupt_timeout = 6.0\n"
        "terminate_timeout = 1.0\n"
        f'commands = [[{words}, {{ replace = "posargs", extend = true }}]]\n'
    )
