"""The workflow and the action for a user's repository, made from the ones that this project runs itself."""

import json
import re
from pathlib import Path

from dlc_matrix.errors import UsageError
from dlc_matrix.starting.origin import this_package

ACTION = ".github/actions/dlc-matrix"


def github_files(matrix: Path) -> dict[Path, str]:
    """The action is copied, so that the workflow needs no other repository to be reachable or trusted."""
    matrix = matrix.absolute()
    top = next((folder for folder in matrix.parents if (folder / ".git").exists()), matrix.parent)
    settings = {"MATRIX_FILE": matrix.relative_to(top).as_posix(), "DLC_MATRIX": this_package()}
    if any("${{" in value for value in settings.values()):
        raise UsageError(f"GitHub would read a part of {matrix} as an expression; rename it")
    workflow = _shipped(".github/workflows/matrix.yml").replace("uses: ./ ", f"uses: ./{ACTION} ")
    workflow = re.sub(
        rf"^(  ({'|'.join(settings)}): ).*", lambda line: line[1] + json.dumps(settings[line[2]]), workflow, flags=re.M
    )
    return {top / f".github/workflows/{matrix.stem}.yml": workflow, top / ACTION / "action.yml": _shipped("action.yml")}


def _shipped(path: str) -> str:
    packaged = Path(__file__).with_name("github_files") / Path(path).name
    # A wheel holds them beside this file; a checkout has them in their places.
    return (packaged if packaged.exists() else Path(__file__).parents[3] / path).read_text(encoding="utf-8")
