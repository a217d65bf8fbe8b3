"""Takes secrets out of a cell's result, without changing what it counts or what its gates see."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from functools import cache
from pathlib import Path

from dlc_matrix.host.secrets import Masker
from dlc_matrix.results.model import Case, CellResult


def mask_result(result: CellResult, masker: Masker, root: Path) -> CellResult:
    """`root` is the folder of the code under test."""
    if not masker:
        return result
    in_source = _make_source_check((root / result.workdir, root))

    def test_id(test: str) -> str:
        address, bracket, parameters = test.partition("[")
        if masker.name(address) != address and in_source(address):
            return address + bracket + masker.name(parameters)
        return masker.name(test)

    # A name that a gate spells out is in the matrix file, so it is no secret.
    gated = {gate.metric for gate in result.gates}
    ids = _mask_distinctly([case.id for case in result.cases], test_id)
    names = _mask_distinctly(
        [name for case in result.cases for name, _ in case.metrics],
        lambda name: name if name in gated else masker.name(name),
    )

    def case_of(case: Case) -> Case:
        return replace(
            case,
            id=ids[case.id],
            message=masker.text(case.message),
            text=masker.text(case.text),
            output=masker.text(case.output),
            flaky=masker.text(case.flaky),
            metrics=tuple((names[name], value) for name, value in case.metrics),
        )

    patterns = {gate.test: gate for gate in result.gates if gate.test}
    matches = {
        shown: [pattern for pattern, gate in patterns.items() if gate.selects(test)]
        for test, shown in ids.items()
        if patterns and shown != test
    }
    return replace(
        result,
        reason=replace(result.reason, message=masker.text(result.reason.message)),
        cases=tuple(map(case_of, result.cases)),
        masked_matches=matches,
    )


def _mask_distinctly(originals: Collection[str], mask: Callable[[str], str]) -> dict[str, str]:
    """Each name as it is shown. Those that would become equal are numbered."""
    shown = {original: mask(original) for original in originals}
    taken = {original for original in shown if shown[original] == original}
    for original in sorted(shown.keys() - taken):
        name, number = shown[original], 1
        while shown[original] in taken:
            number += 1
            shown[original] = f"{name} ({number})"
        taken.add(shown[original])
    return shown


def _make_source_check(roots: Iterable[Path]) -> Callable[[str], bool]:
    """Tells whether the code has the file, class and function of an address, so that they are no secret."""

    @cache
    def source_of(path: str) -> bytes | None:
        for root in roots:
            try:
                return (root / path).read_bytes()
            except (OSError, ValueError):
                continue
        return None

    def in_source(address: str) -> bool:
        path, *names = address.split("::")
        source = source_of(path)
        return source is not None and all(name.encode(errors="replace") in source for name in names)

    return in_source
