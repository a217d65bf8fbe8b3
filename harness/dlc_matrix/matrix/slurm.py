"""The `slurm` table, which holds the settings of a cell's batch job."""

import re
from dataclasses import dataclass
from typing import Annotated

from dlc_matrix.matrix import values
from dlc_matrix.matrix.document import InvalidValueError
from dlc_matrix.matrix.keys import STRING, ValueKey, list_schema

# The options of sbatch that `options` may not have, by what to do instead. A short form follows its long one.
_RESERVED = {
    "set slurm.partition": "partition -p",
    "set gpus and gpu-model outside the slurm table": "gpus -G gpus-per-node gpus-per-socket gpus-per-task",
    "a cell runs as one task on one node; remove it": "nodes -N ntasks -n ntasks-per-node ntasks-per-gpu array -a",
    "dlc-matrix must be able to follow the job; remove it": "job-name -J output -o error -e input -i chdir -D export "
    "export-file get-user-env requeue wait -W wrap clusters -M test-only quiet -Q",
}
_ONE_LINE = r"[^\x00-\x1f\x7f]+"


def _parse_options(value: object) -> tuple[str, ...]:
    """Return one word for each option, with its value attached."""
    options: list[str] = []
    for item in values.split_arguments(value) if isinstance(value, str) else values.as_list(value):
        word = values.parse_scalar(item, 'an option of sbatch, such as "--nice=10"')
        if not re.fullmatch(_ONE_LINE, word):
            raise InvalidValueError("an option is empty, or has a line break or another control character; remove it")
        if re.match(r"--?[A-Za-z]", word):
            options.append(word)
        elif options and re.fullmatch(r"-\w|--[\w-]+", options[-1]):
            options[-1] += f"={word}" if options[-1].startswith("--") else word
        else:
            raise values.mismatch_error('an option of sbatch, such as "--nice=10"', word)
    for option in options:
        _refuse_reserved(option)
    return tuple(options)


def _refuse_reserved(option: str) -> None:
    name = re.split("[= ]", option)[0] if option.startswith("--") else option[:2]
    if name == "--gres" and re.search(r"[=,](gres[:/])?gpu\b", option):
        name = "--gpus"
    for fix, reserved in _RESERVED.items():
        spellings = [word if word.startswith("-") else f"--{word}" for word in reserved.split()]
        if any(spelling.startswith(name) for spelling in spellings):  # sbatch accepts a prefix of an option
            raise InvalidValueError(f'"{option}" cannot be given here; {fix}')


def _parse_cpus(value: object) -> int:
    return int(values.pattern_parser("[1-9][0-9]{0,3}", "a number of CPUs, such as 8")(value))


@dataclass(frozen=True)
class Slurm:
    """Each field declares the key of the same name."""

    partition: Annotated[
        str | None,
        ValueKey(
            values.pattern_parser(_ONE_LINE, "a partition's name"),
            default_help="the cluster's default",
            help="The partition of the job. Separate several with commas.",
        ),
    ] = None
    account: Annotated[
        str | None,
        ValueKey(
            values.pattern_parser(_ONE_LINE, "an account's name"),
            default_help="your default account",
            help="The account that the job is charged to.",
        ),
    ] = None
    qos: Annotated[
        str | None,
        ValueKey(values.pattern_parser(_ONE_LINE, "the name of a QOS"), help="The job's quality of service."),
    ] = None
    constraint: Annotated[
        str | None,
        ValueKey(
            values.pattern_parser(_ONE_LINE, 'features of a node, such as "ib&avx512"'),
            help="The features that the node must have, as for `sbatch --constraint`.",
        ),
    ] = None
    cpus: Annotated[
        int | None,
        ValueKey(_parse_cpus, default_help="the cluster's default", help="The number of CPUs that the job gets."),
    ] = None
    options: Annotated[
        tuple[str, ...],
        ValueKey(
            _parse_options,
            schema=list_schema(STRING),
            help='[More options](slurm.md#the-job) for `sbatch`, such as `["--reservation=ci", "--nice=10"]`.',
        ),
    ] = ()
    images: Annotated[
        str | None,
        ValueKey(
            values.pattern_parser(r"[^\x00-\x1f\x7f\\]+", 'a directory, such as "/scratch/me/dlc-matrix"'),
            schema=STRING,
            default_help="a directory in `~/.cache/dlc-matrix`",
            help="[A directory](slurm.md#the-shared-directory) that the nodes share with this machine, under the same "
            "path. It holds the converted images and the files of running jobs.",
        ),
    ] = None
