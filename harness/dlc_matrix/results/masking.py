"""Masks secrets in a cell's result, without changing its test counts or the outcomes of its gates."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from functools import cache
from pathlib import Path

import msgspec

from dlc_matrix.host.secrets import Masker
from dlc_matrix.results.model import Case, CellResult
from dlc_matrix.results.recordings import ModelRecording


def mask_result(result: CellResult, masker: Masker, root: Path) -> CellResult:
    """Return the result with its secrets masked. `root` is the directory of the code under test."""
    if not masker:
        return result
    in_source = _make_source_check((root / result.workdir, root))

    def mask_test_id(test: str) -> str:
        address, bracket, parameters = test.partition("[")
        if masker.name(address) != address and in_source(address):
            return address + bracket + masker.name(parameters)
        return masker.name(test)

    # A metric name that a gate uses is written in the matrix file, so it is not a secret.
    gated = {gate.metric for gate in result.gates}
    ids = _mask_distinctly([case.id for case in result.cases], mask_test_id)
    names = _mask_distinctly(
        [name for case in result.cases for name, _ in case.metrics],
        lambda name: name if name in gated else masker.name(name),
    )

    def mask_recording(recording: ModelRecording) -> ModelRecording:
        calls = tuple(replace(call, module=masker.name(call.module)) for call in recording.calls)
        return replace(recording, name=masker.name(recording.name), calls=calls)

    def mask_case(case: Case) -> Case:
        return msgspec.structs.replace(
            case,
            id=ids[case.id],
            message=masker.text(case.message),
            text=masker.text(case.text),
            output=masker.text(case.output),
            flaky=masker.text(case.flaky),
            metrics=tuple((names[name], value) for name, value in case.metrics),
            recordings=tuple(map(mask_recording, case.recordings)),
        )

    patterns = {gate.test: gate for gate in result.gates if gate.test}
    matches = {
        masked: [pattern for pattern, gate in patterns.items() if gate.selects(test)]
        for test, masked in ids.items()
        if patterns and masked != test
    }
    if result.split:
        setups = tuple(
            replace(setup, test=ids[setup.test], scope=mask_test_id(setup.scope))
            for setup in result.split.setups
            if setup.test in ids
        )
        result = replace(result, split=replace(result.split, setups=setups))
    return replace(
        result,
        reason=replace(result.reason, message=masker.text(result.reason.message)),
        cases=tuple(map(mask_case, result.cases)),
        masked_matches=matches,
    )


def _mask_distinctly(originals: Collection[str], mask: Callable[[str], str]) -> dict[str, str]:
    """Map each name to its masked form. Names that would become equal get a number."""
    masked = {original: mask(original) for original in originals}
    taken = {original for original in masked if masked[original] == original}
    for original in sorted(masked.keys() - taken):
        name, number = masked[original], 1
        while masked[original] in taken:
            number += 1
            masked[original] = f"{name} ({number})"
        taken.add(masked[original])
    return masked


def _make_source_check(roots: Iterable[Path]) -> Callable[[str], bool]:
    """Return a function that checks whether a test's file, class and function appear in the source code.

    Such names are not secrets, even if they contain a secret's value.
    """

    @cache
    def read_source(path: str) -> bytes | None:
        for root in roots:
            try:
                return (root / path).read_bytes()
            except (OSError, ValueError):
                continue
        return None

    def in_source(address: str) -> bool:
        path, *names = address.split("::")
        source = read_source(path)
        return source is not None and all(name.encode(errors="replace") in source for name in names)

    return in_source
