"""Every setting of a cell. To add one, add a field to `Settings` and run `scripts/tox -e docs`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated

from dlc_matrix.matrix import values
from dlc_matrix.matrix.gates import GATE_SCHEMA, METRIC_SCHEMA, Gate, Metric, parse_gate, parse_metric
from dlc_matrix.matrix.keys import (
    BOOLEAN,
    STRING,
    ListKey,
    MappingKey,
    TableKey,
    ValueKey,
    declared_keys,
    enum_schema,
    list_schema,
    table_schema,
)
from dlc_matrix.matrix.kubernetes import Kubernetes
from dlc_matrix.matrix.slurm import Slurm
from dlc_matrix.matrix.values import Runners, parse_runners

# A placeholder in `install` for the default command, so that `extend-install` can keep that command.
INSTALL_PROJECT = ""
# The names in `indexes` that need no package to refer to them.
INDEXES = ("pypi", "pytorch", "conda-forge")

COVERS = ("all", "pairs")

_TOOLKITS = ("runtime", "devel")
_WITHOUT_GPU = ("require", "skip", "cpu")


@dataclass(frozen=True)
class Settings:
    """Each field declares the matrix key of the same name, with dashes for its underscores."""

    # Which cells run.

    # --resume hashes the settings' repr, and a cell's verdict does not depend on which other cells run.
    cover: Annotated[
        str,
        ValueKey(
            values.choice_parser(*COVERS),
            schema=enum_schema(*COVERS),
            help='Which of the table\'s cells run. `"pairs"` takes [a small subset](../how-to/run-fewer-cells.md) '
            "that contains every possible pair of axis values.",
        ),
    ] = field(default="all", repr=False)

    # What runs in the cell.

    tests: Annotated[
        tuple[str, ...],
        ListKey(
            values.parse_text,
            default_help="what pytest finds",
            help="The test paths or node ids to run, relative to `workdir`.",
        ),
    ] = ()
    pytest_args: Annotated[
        tuple[str, ...],
        ListKey(
            lambda value: values.parse_scalar(value, "an argument"),
            shell_split=True,
            help="More arguments for pytest. Give a list, or one string, which is split as a shell would split it.",
        ),
    ] = ()
    workdir: Annotated[
        str,
        ValueKey(values.parse_relative_path, help="The directory in which pytest runs, relative to the matrix file."),
    ] = "."
    workers: Annotated[
        str,
        ValueKey(
            values.count_parser("per-gpu"),
            default_help="`0`",
            help="The number of pytest-xdist workers. They share the cell's GPUs. "
            'With [`"per-gpu"`](cells.md#gpus), there is one worker for each GPU, and it sees only that GPU.',
        ),
    ] = "0"
    split: Annotated[
        str,
        ValueKey(
            values.parse_split,
            default_help="`1`",
            help="The number of [parts](../how-to/split-a-run.md#split-a-long-cell) that the cell's tests are divided "
            'into, or `"auto"`. Each part runs in its own container with its own GPUs, and they give one result.',
        ),
    ] = field(default="1", repr=False)
    command: Annotated[
        tuple[str, ...], ListKey(values.parse_text, help="[Commands](cells.md#commands) to run instead of pytest.")
    ] = ()
    timeout: Annotated[
        float,
        ValueKey(
            values.parse_duration,
            default_help='`"1h"`',
            help='The time limit for a cell\'s `install` commands and tests, such as `"90s"`, `"20m"` or `"1h30m"`. '
            "Building the image does not count.",
        ),
    ] = 3600.0
    test_timeout: Annotated[
        float,
        ValueKey(
            values.parse_duration,
            default_help="no limit",
            help="The time limit for one test or command. One that exceeds it is stopped, and the others still run.",
        ),
    ] = 0.0
    retries: Annotated[
        int, ValueKey(values.parse_count, help="How many times a failed test is [retried](pytest.md#retries).")
    ] = 0
    coverage: Annotated[
        bool,
        ValueKey(
            values.parse_boolean,
            schema=BOOLEAN,
            help="If this is true, coverage.py measures the project in the cell, and the data of all such cells is "
            "[merged into `reports/coverage/`](../how-to/coverage.md).",
        ),
    ] = field(default=False, repr=False)

    # What the cell gets from the host.

    pass_env: Annotated[
        tuple[str, ...],
        ListKey(
            values.pattern_parser(r"[\w*?\[\]!-]+", 'a variable\'s name or a glob such as "HF_*"'),
            help="The names or globs of environment variables to pass into the cell. Their values are never stored, "
            "and they are [masked](cells.md#secrets) in the cell's output.",
        ),
    ] = ()
    mounts: Annotated[
        tuple[str, ...],
        ListKey(
            values.parse_mount,
            help='Host paths to mount in the cell, each as `"host-path:/cell-path"`. Add `:ro` for read-only. '
            "A relative host path starts from the directory of the matrix file.",
        ),
    ] = ()
    memory: Annotated[
        int | None,
        ValueKey(values.parse_size, default_help="no limit", help='The container\'s memory limit, such as `"16g"`.'),
    ] = None
    # This is a limit and reserves nothing. NCCL, DeepSpeed and data loaders all need more than Docker's 64 MiB.
    shm_size: Annotated[
        int, ValueKey(values.parse_size, default_help='`"8g"`', help="The size of the container's shared memory.")
    ] = 8 * 2**30

    # What counts as a failure.

    allow_failure: Annotated[
        bool,
        ValueKey(
            values.parse_boolean,
            schema=BOOLEAN,
            help="If this is true, a failing cell is still reported as failing, but it does not change the exit code.",
        ),
    ] = False
    without_gpu: Annotated[
        str,
        ValueKey(
            values.choice_parser(*_WITHOUT_GPU),
            schema=enum_schema(*_WITHOUT_GPU),
            help='What happens if the host has too few GPUs. `"require"` leaves the cell unrun and gives exit code 3, '
            '`"skip"` skips the cell, and `"cpu"` runs it with whatever the host has.',
        ),
    ] = "require"
    substitutes: Annotated[
        bool,
        ValueKey(
            values.parse_boolean,
            schema=BOOLEAN,
            help="If this is true, the cell may use [another base image, CUDA build or runtime](substitutes.md) "
            "when the right one is not available.",
        ),
    ] = False

    # How the image is built.

    base: Annotated[
        str | None,
        ValueKey(
            values.parse_image,
            default_help="chosen from `cuda` and `os`",
            help="A Debian or Ubuntu image to build on. If it is older than Ubuntu 22.04, set `os` to match it.",
        ),
    ] = None
    toolkit: Annotated[
        str | None,
        ValueKey(
            values.choice_parser(*_TOOLKITS),
            schema=enum_schema(*_TOOLKITS),
            default_help="[as needed](../explanation/images.md#the-base)",
            help='How much of the CUDA toolkit the base image has. `"runtime"` has the CUDA libraries, '
            'and `"devel"` also has nvcc.',
        ),
    ] = None
    apt: Annotated[
        tuple[str, ...],
        ListKey(
            values.pattern_parser(r"[a-z0-9][\w+.:=~-]*", 'one system package, such as "git" or "git=1:2.34"'),
            help="System packages to install in the image.",
        ),
    ] = ()
    setup: Annotated[
        tuple[str, ...],
        ListKey(
            values.parse_text,
            help="Bash commands that run while the image is built, after the packages are installed. "
            "The code under test has not been copied in at that point.",
        ),
    ] = ()
    indexes: Annotated[
        Mapping[str, str],
        MappingKey(
            values.parse_index_name,
            values.parse_url,
            example='{ pytorch = "https://…" }',
            schema=STRING,
            default_help="[your own configuration](../how-to/mirrors.md)",
            help="The URLs of package indexes, by name. You can set `pypi`, `pytorch` (the URL that has `cu128/` "
            "below it) and `conda-forge`, and add names of your own for a package's `index` to refer to.",
        ),
    ] = field(default_factory=dict)
    as_of: Annotated[
        str | None,
        ValueKey(
            values.parse_date,
            schema={},  # TOML has a date type, which JSON Schema cannot express.
            default_help='the date of the DLC, or else `"now"`',
            help="Resolve packages as they were at the end of this day (UTC). Exact versions and pytest are exempt. "
            "The index must provide upload times.",
        ),
    ] = None
    # This is not a key. It is copied from the `platform` axis, which a cell keeps only if it was given as a list.
    platform: str | None = None

    # Metrics.

    metrics: Annotated[
        tuple[Metric, ...],
        ListKey(
            parse_metric,
            schema=METRIC_SCHEMA,
            help="[Values to read from the log](metrics.md#metrics). Each has a name and a regular expression.",
        ),
    ] = ()
    gates: Annotated[
        tuple[Gate, ...],
        ListKey(
            parse_gate,
            schema=GATE_SCHEMA,
            help="[Limits on metrics](metrics.md#gates). Each gate is reported as a test case.",
        ),
    ] = ()

    # Where the cell runs. A runtime's own settings are one `TableKey`, like `kubernetes`.

    runs_on: Annotated[
        Runners | None,
        ValueKey(
            parse_runners,
            schema={"anyOf": [list_schema(STRING), table_schema({"group": STRING, "labels": list_schema(STRING)})]},
            default_help='`["self-hosted", "linux", "gpu"]`, or `"ubuntu-latest"` for a cell without GPUs. '
            "[Arm](#arm) has other defaults",
            help="The [GitHub Actions runners](../how-to/github-actions.md) for the cell. "
            "Give their labels, or `{ group, labels }`.",
        ),
    ] = None
    registry: Annotated[
        str | None,
        ValueKey(
            values.parse_repository,
            help="The image repository that [images are pushed to and pulled from](../how-to/share-images.md).",
        ),
    ] = None
    kubernetes: Annotated[
        Kubernetes,
        TableKey(Kubernetes, example='{ namespace = "ci" }', help="The settings of [the cell's Job](kubernetes.md)."),
    ] = field(default_factory=Kubernetes)
    slurm: Annotated[
        Slurm,
        TableKey(Slurm, example='{ partition = "gpu" }', help="The settings of [the cell's batch job](slurm.md)."),
    ] = field(default_factory=Slurm)

    # The code under test.

    project: Annotated[
        str | None,
        ValueKey(
            values.parse_project,
            manual_table="code",
            help='The directory of the package to install, with any extras, such as `".[test]"`. '
            "Its dependencies are locked.",
        ),
    ] = None
    requirements: Annotated[
        tuple[str, ...],
        ListKey(
            values.parse_relative_path,
            manual_table="code",
            help="[Requirements files, dependency groups and environments](projects.md) to lock and install.",
        ),
    ] = ()
    ignore_bounds: Annotated[
        tuple[str, ...],
        ListKey(
            values.parse_package_name,
            manual_table="code",
            help="Packages for which the matrix's version wins over the bounds in `project` and `requirements`. "
            "The results list each bound that was ignored.",
        ),
    ] = ()
    install: Annotated[
        tuple[str, ...],
        ListKey(
            values.parse_text,
            manual_table="code",
            default_help="installs `project` without its dependencies",
            help="Commands that build and install the copied code. They run before the cell is given a GPU. "
            "Use `extend-install` to keep the default command too.",
        ),
    ] = (INSTALL_PROJECT,)
    before: Annotated[
        tuple[str, ...], ListKey(values.parse_text, manual_table="code", help="Commands to run before the tests.")
    ] = ()
    copy: Annotated[
        tuple[str, ...],
        ListKey(
            values.parse_relative_path,
            manual_table="code",
            help='Globs of files that git ignores but that the cell needs. Add `".git"` to copy the commits and tags.',
        ),
    ] = ()


SETTINGS = declared_keys(Settings)
