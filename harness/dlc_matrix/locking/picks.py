"""Turns a range with `pick` into the versions that become cells."""

from dlc_matrix.errors import BuildProblem
from dlc_matrix.locking.answers import Answers
from dlc_matrix.locking.bounds import find_bounds, join_specifiers
from dlc_matrix.locking.model import Conflict
from dlc_matrix.matrix.cell import Cell
from dlc_matrix.matrix.versions import fits
from dlc_matrix.matrix.versions import wanted as typed
from dlc_matrix.projects.model import Declared


def pick_versions(cell: Cell, name: str, declared: Declared, answers: Answers, earlier: Declared | None) -> list[str]:
    """The values that `pick` stands for. A series keeps its cell's id when a patch comes out.

    `earlier` is what release 0.1.0 read, if the lock is from that release.
    """
    options = cell.options_of(name)
    bounds = find_bounds(declared, name, None).specifier
    allowed = join_specifiers([options.within, bounds])

    def ask() -> str | Conflict:
        index = None if options.index == "pytorch" else options.index or dict(declared.sources).get(name)
        found = answers.listing(name, cell, index).versions(allowed, as_of=cell.as_of)
        texts = [str(v) if options.pick == "all" else f"{v.major}.{v.minor}" for v in found]
        return " ".join(dict.fromkeys(texts)) or Conflict((name + allowed,), "")

    question = f"{options.pick} of {name} {options.within}"
    if options.index:
        question += f", from {options.index}"
    if cell.as_of:
        question += f", as of {cell.as_of}"
    # A list that was locked without the bounds is kept, and only filtered.
    bounded = f"{question}, within {bounds}"
    if bounds and (answers.stored_choice(bounded) or not isinstance(answers.stored_choice(question), str)):
        question = bounded
    elif earlier:
        bounds = find_bounds(earlier, name, None).specifier
    answer = answers.choice(question, cell, ask)
    texts = [] if isinstance(answer, Conflict) else answer.split()
    if options.pick == "all":
        values = [typed(f"=={text}").text for text in texts if fits(text, bounds)]
    else:
        values = [text for text in texts if any(fits(f"{text}.{patch}", bounds) for patch in range(100))]
    if not values:
        raise BuildProblem("conflict", f"{name} has no release in {allowed} ({cell.places[name]}); check both")
    return values
