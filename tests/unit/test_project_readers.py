"""Reading dependencies from each kind of project file."""

import codecs
import re

import pytest

from dlc_matrix.host.network import Network
from dlc_matrix.matrix.cell import Cell
from dlc_matrix.matrix.settings import Settings
from dlc_matrix.projects.declarations import Declarations
from dlc_matrix.projects.discovery import is_installable
from dlc_matrix.projects.model import ProjectError
from dlc_matrix.projects.readers import find_sources
from dlc_matrix.util.concurrency import Cancellation

PROJECT = '[project]\nname = "mine"\nversion = "1"\n'
POETRY = '[tool.poetry]\nname = "mine"\nversion = "1"\n'
SETUPTOOLS = '[build-system]\nrequires = ["setuptools"]\n'
HATCHLING = '[build-system]\nrequires = ["hatchling"]\nbuild-backend = "hatchling.build"\n'
COMMIT = "a" * 40


@pytest.fixture
def declare(project):
    def write(files):
        for name, text in files.items():
            project.write(name, text)
        return Declarations(project.root, lambda: Network.from_environment(project.root), Cancellation())

    return write


def cell(*requirements, project=None, ignore_bounds=(), **axes):
    settings = Settings(requirements=requirements, project=project, ignore_bounds=ignore_bounds, platform="x86_64")
    return Cell("cell", {"python": "3.12", **axes}, settings)


def texts(dependencies):
    return [str(one.requirement).replace(" ", "") for one in dependencies]


@pytest.mark.parametrize(
    ("line", "expected", "cuda"),
    [
        ("Six==1.16.0 \\\n  --hash=sha256:ab \\\n  --hash sha256:cd  # why", "six==1.16.0", None),
        ("torch==2.4.1+cu121", "torch==2.4.1", "12.1"),
        ("torchvision==0.19.1+cpu", "torchvision==0.19.1", "cpu"),
        ("torch==2.6.0 --index-url https://download.pytorch.org/whl/cu118", "torch==2.6.0", "11.8"),
        (
            "https://download.pytorch.org/whl/cu118/torch-2.6.0%2Bcu118-cp312-cp312-linux_x86_64.whl",
            "torch==2.6.0",
            "11.8",
        ),
        ("torch-scatter==2.1.2+pt24cu121", "torch-scatter==2.1.2+pt24cu121", None),
        ("https://h.invalid/my_lib-1-py3-none-any.whl", "my-lib@https://h.invalid/my_lib-1-py3-none-any.whl", None),
        (
            "git+https://h.invalid/a.git@v1#egg=lib[x]&subdirectory=s",
            "lib[x]@git+https://h.invalid/a.git@v1#subdirectory=s",
            None,
        ),
        ("git+git@h.invalid:me/a.git#egg=lib-1.0", "lib@git+ssh://git@h.invalid/me/a.git", None),
        ("lib==${LIB_VERSION}", "lib==3", None),
        ("numpy=1.26.4=py312h2809609_0", "numpy==1.26.4.*", None),
    ],
)
def test_requirement_lines_are_parsed(declare, monkeypatch, line, expected, cuda):
    monkeypatch.setenv("LIB_VERSION", "3")
    info = declare({"requirements.txt": line}).read("requirements.txt")
    assert (texts(info.dependencies), info.cuda, info.indexes, info.warnings) == ([expected], cuda, {}, ())


@pytest.mark.parametrize("content", [codecs.BOM_UTF8 + b"six\r\n", "six\r\n".encode("utf-16")])
def test_a_byte_order_mark_gives_the_encoding(project, declare, content):
    (project.root / "requirements.txt").write_bytes(content)
    assert texts(declare({}).read("requirements.txt").dependencies) == ["six"]


@pytest.mark.parametrize(
    ("file", "content", "words"),
    [
        ("requirements.txt", "--pre\nsix", "requirements.txt:1: the option --pre is not applied"),
        ("requirements.txt", "-f ./wheels", "./wheels is not searched"),
        (
            "requirements.txt",
            "six @ file:///home/conda/feedstock_root/six_1/work",
            "URLs of six are conda build directories",
        ),
        ("requirements.txt", "-i https://${UNSET_LOGIN}@h.invalid/simple", "needs UNSET_LOGIN"),
        ("requirements.txt", "torch==2.6.0+cu118", 'set cuda = "11.8"'),
        ("requirements.txt", "torch==2.6.0+rocm6.1", "rocm6.1 build is not supported"),
        ("requirements.txt", "-e .", "the project is not installed"),
        ("pyproject.toml", PROJECT + '[tool.uv]\nexclude-newer = "2024-01-01"', "the matrix can set as-of"),
        ("pyproject.toml", POETRY + '[tool.poetry.dependencies]\nsix = "^1 || ^3"', "includes the versions between"),
        ("tox.ini", "[testenv]\nsetenv = BACKEND = numpy", "sets BACKEND for its tests"),
        ("tox.ini", "[testenv]\ncommands_pre = pip install six", "`pip install six` is not run"),
    ],
)
def test_unsupported_options_cause_a_warning(declare, file, content, words):
    [warning] = declare({file: content}).for_cell(cell(file)).warnings
    assert words in warning


@pytest.mark.parametrize(
    ("file", "content", "words"),
    [
        ("requirements.txt", "-e ../sibling", "outside the directory of the matrix file"),
        ("requirements.txt", "./third_party/lib", "check out the git submodule"),
        ("requirements.txt", "--no-such-option", "requirements.txt:1: unrecognized arguments"),
        ("requirements.txt", "git+https://me:hunter2@h.invalid/a", "login in a git address"),
        ("requirements.txt", "lib @ https://h.invalid/lib.zip?t=${MY_TOKEN}", "put it in ~/.netrc"),
        ("environment.yml", "dependencies:\n  - a\n b: [", "environment.yml:3 is not valid YAML"),
        ("environment.yml", "name: empty", "no list of dependencies"),
        ("tox.ini", "deps = six", "not a valid INI file"),
        ("tox.ini", "[testenv]\ndeps = {[testenv]deps}", "refers to itself"),
        ("pyproject.toml", PROJECT + 'dependencies = "six"', "dependencies must be a list of strings"),
        (
            "pyproject.toml",
            PROJECT + 'dependencies = ["a"]\n[tool.uv.sources]\na = { workspace = true }',
            "no such member",
        ),
        ("pyproject.toml", PROJECT + 'dependencies = ["a"]\n[tool.uv.sources]\na = { index = "b" }', "not defined"),
    ],
)
def test_an_error_names_its_cause(declare, monkeypatch, file, content, words):
    monkeypatch.setenv("MY_TOKEN", "hunter2")
    with pytest.raises(ProjectError, match=re.escape(words)) as raised:
        declare({file: content}).for_cell(cell(file))
    assert "hunter2" not in raised.value.message


def test_poetry_is_read_without_its_backend(declare):
    pyproject = """
        [tool.poetry.dependencies]
        python = ">=3.9,<3.9.7 || >3.9.7,<4"
        caret = "^0.3.1"
        exact = "1.2"
        split = [{ version = "~1.1", python = "<3.11" }, { version = "*", python = ">=3.11", extras = ["x"] }]
        forked = { git = "https://h.invalid/f.git", tag = "v1", optional = true }
        torch = { version = "2.4.1", source = "gpu" }
        [tool.poetry.extras]
        more = ["forked"]
        [[tool.poetry.source]]
        name = "gpu"
        url = "https://download.pytorch.org/whl/cu118"
        priority = "explicit"
    """
    metadata = declare({"pyproject.toml": POETRY + pyproject}).project(".")
    assert (metadata.python, metadata.cuda) == ("!=3.9.7,<4,>=3.9", "11.8")
    assert texts(metadata.list_dependencies(["more"])) == [
        "caret<0.4.0,>=0.3.1",
        "exact==1.2",
        'split<1.2,>=1.1;python_version<"3.11"',
        'split[x];python_version>="3.11"',
        "torch==2.4.1",
        "forked@git+https://h.invalid/f.git@v1",
    ]


def test_a_uv_source_applies_only_to_its_marker_extra_or_group(declare):
    pyproject = """
        dependencies = ["a"]
        optional-dependencies = { gpu = ["b"], cpu = ["b"] }
        [dependency-groups]
        test = ["c", "mine[gpu]"]
        [tool.uv.sources]
        a = [{ git = "https://h.invalid/mac", marker = "sys_platform == 'darwin'" },
             { git = "https://h.invalid/new", marker = "python_version >= '3.12'" }]
        b = { url = "https://h.invalid/b.zip", extra = "gpu" }
        c = { git = "https://h.invalid/c", rev = "v1", subdirectory = "lib", group = "test" }
    """
    declarations = declare({"pyproject.toml": PROJECT + pyproject + HATCHLING})
    assert texts(declarations.for_cell(cell(project=".[cpu]", python="3.11")).dependencies) == ["a", "b"]
    assert set(texts(declarations.for_cell(cell("pyproject.toml:test", project=".")).dependencies)) == {
        "a@git+https://h.invalid/new",
        "b@https://h.invalid/b.zip",
        "c@git+https://h.invalid/c@v1#subdirectory=lib",
    }
    assert declarations.read_as_first_release(cell("pyproject.toml:test", project=".")).list_requirements(
        constraints=False
    ) == (
        "a",
        "c",
        "mine[gpu]",
    )


def test_a_workspace_member_takes_the_sources_and_overrides_of_the_root(declare):
    root = """
        [tool.uv]
        workspace = { members = ["packages/*"] }
        override-dependencies = ["idna==3.7"]
        exclude-dependencies = ["unwanted"]
        no-build-isolation-package = ["Flash_Attn"]
        sources = { core = { workspace = true } }
    """
    files = {
        "pyproject.toml": root,
        "packages/app/pyproject.toml": PROJECT + 'dependencies = ["core[fast]", "unwanted"]\n' + HATCHLING,
        "packages/lib/pyproject.toml": '[project]\nname = "core"\noptional-dependencies.fast = ["six"]\n' + HATCHLING,
    }
    declared = declare(files).for_cell(cell(project="packages/app"))
    assert (texts(declared.dependencies), texts(declared.overrides)) == (["six"], ["idna==3.7"])
    assert (declared.excluded, declared.unisolated) == (("core", "unwanted"), ("flash-attn",))
    assert declared.installation.local == (("packages/lib", True, True),)


def test_hatch_environments_inherit_from_their_template(declare):
    environments = """
        [envs.default]
        dependencies = ["pytest"]
        env-vars = { MODE = "fast", PIP_EXTRA_INDEX_URL = "https://download.pytorch.org/whl/cpu" }
        [envs.gpu]
        extra-dependencies = ["six"]
        features = ["Arrays"]
        [envs.lint]
        detached = true
        extra-dependencies = ["ruff"]
    """
    declarations = declare({"hatch.toml": environments})
    info = declarations.read("hatch.toml:gpu")
    assert (texts(info.dependencies), info.extras) == (["pytest", "six"], ("arrays",))
    assert (info.env, info.cuda) == ({"MODE": "fast"}, "cpu")
    assert texts(declarations.read("hatch.toml:lint").dependencies) == ["ruff"]


TOX_INI = """
    [tox]
    envlist = py{311,312}-{old,new}
    [base]
    deps = pytest  # everywhere
    [testenv]
    extras = test
    deps =
        {[base]deps}
        -r{toxinidir}/more.txt
        old: numpy<2
        !old: numpy>=2
        py{310,311}: tomli
        py312-new,other: six
    [testenv:{lint,style}]
    deps = ruff
"""
TOX_TOML = """
    [env_run_base]
    deps = ["pytest", "-r more.txt"]
    [env.slow]
    deps = [{ replace = "ref", of = ["env_run_base", "deps"], extend = true }, "six"]
"""


@pytest.mark.parametrize(
    ("entry", "expected"),
    [
        ("tox.ini", "pytest more numpy>=2 helper"),
        ("tox.ini:py311-old", "pytest more numpy<2 tomli helper"),
        ("tox.ini:new", "pytest more numpy>=2 six helper"),
        ("tox.ini:style", "ruff helper"),
        ("tox.toml", "pytest more"),
        ("tox.toml:slow", "pytest more six"),
        ("setup.cfg", "from-cfg"),
        ("pyproject.toml:tox", "from-pyproject"),
        ("pyproject.toml:dev", "grouped older"),
        ("pyproject.toml:pdm.dev", "from-pdm"),
        ("pyproject.toml[test]", "helper"),
        ("Pipfile", 'six lib[x]==1;sys_platform=="linux"'),
        ("Pipfile:dev", "pytest>=8"),
        ("pixi.toml", "torch<3,>=2.4 six"),
        ("pixi.toml:test", "pytest"),
    ],
)
def test_each_entry_gives_its_own_dependencies(declare, entry, expected):
    pyproject = """
        optional-dependencies = { test = ["helper"] }
        [dependency-groups]
        dev = ["grouped"]
        [tool]
        uv.dev-dependencies = ["older"]
        pdm.dev-dependencies.dev = ["from-pdm"]
        tox.env_run_base.deps = ["from-pyproject"]
    """
    pipfile = """
        [packages]
        six = "*"
        lib = { version = "==1", extras = ["x"], sys_platform = "== 'linux'" }
        [dev-packages]
        pytest = ">=8"
    """
    pixi = 'dependencies.pytorch = ">=2.4,<3"\npypi-dependencies.six = "*"\nfeature.test.dependencies.pytest = "*"'
    files = {"tox.ini": TOX_INI, "tox.toml": TOX_TOML, "setup.cfg": "[testenv]\ndeps = from-cfg", "more.txt": "more"}
    declarations = declare(files | {"pyproject.toml": PROJECT + pyproject, "Pipfile": pipfile, "pixi.toml": pixi})
    assert texts(declarations.for_cell(cell(entry)).dependencies) == expected.split()


def test_a_conda_export_keeps_only_its_python_packages(declare):
    export = """
        dependencies:
          - _libgcc_mutex=0.1=main
          - python=3.10.4=h12debd9_0
          - pytorch::pytorch=2.0.1=py3.10_cuda11.7_cudnn8.5.0_0
          - some-c-library=1.2=h5eee18b_0
          - libpng=1.6.37
          - librosa >= 0.9, <1
          - matplotlib-base 3.5.*
          - numpy=1.22.3=py310hfa59a62_0
          - pip:
              - numpy==1.24.0
        prefix: /home/me/envs/mine
    """
    info = declare({"environment.yml": export}).read("environment.yml")
    assert texts(info.dependencies) == ["numpy==1.24.0", "torch==2.0.1.*", "librosa<1,>=0.9", "matplotlib==3.5.*"]
    assert (info.python, info.cuda) == ("==3.10.*", "11.7")
    assert "_libgcc_mutex, some-c-library and libpng" in info.warnings[0]


@pytest.mark.parametrize(
    ("file", "content"),
    [
        (
            "uv.lock",
            f"""package = [
                {{ name = "lib", version = "1.0+cpu", resolution-markers = ["python_full_version < '3.12'"] }},
                {{ name = "lib", version = "2.0", resolution-markers = ["python_full_version >= '3.12'"] }},
                {{ name = "mine", version = "1", source = {{ editable = "." }} }},
                {{ name = "tip", source = {{ git = "https://h.invalid/tip?branch=main#{COMMIT}" }} }}]""",
        ),
        (
            "poetry.lock",
            f"""package = [
                {{ name = "lib", version = "1.0", python-versions = ">=3.8" }},
                {{ name = "lib", version = "2.0", python-versions = "^3.12", markers = "extra == 'a'" }},
                {{ name = "colorama", version = "1", groups = ["main"], markers = {{ main = "os_name == 'nt'" }} }},
                {{ name = "tip", source = {{ resolved_reference = "{COMMIT}" }} }}]""",
        ),
        (
            "pylock.toml",
            f"""dependency-groups = ["test"]
                packages = [
                {{ name = "lib", version = "1.0", marker = "'test' in dependency_groups" }},
                {{ name = "lib", version = "2.0", marker = "python_version >= '3.12'" }},
                {{ name = "tip", vcs = {{ commit-id = "{COMMIT}" }} }}]""",
        ),
        (
            "pdm.lock",
            f"""package = [
                {{ name = "lib", version = "1.0", marker = "python_version < '3.12'" }},
                {{ name = "lib", version = "2.0", marker = "python_version >= '3.12'" }},
                {{ name = "tip", revision = "{COMMIT}" }}]""",
        ),
    ],
)
def test_the_projects_lock_gives_versions_and_commits(declare, file, content):
    locked = cell("requirements.txt", resolution="locked")
    with pytest.raises(ProjectError, match="needs the project's own lock"):
        declare({"requirements.txt": "tip @ git+https://h.invalid/tip@main"}).for_cell(locked)
    declared = declare({file: content}).for_cell(locked)
    assert [declared.locked.versions(python, "x86_64") for python in ("3.11.9", "3.12")] == [
        {"lib": "1.0"},
        {"lib": "2.0"},
    ]
    assert texts(declared.dependencies) == [f"tip@git+https://h.invalid/tip@{COMMIT}"]


def test_sources_are_listed_with_the_most_authoritative_first(project, declare):
    pyproject = """
        dependencies = ["six"]
        optional-dependencies.Docs = ["sphinx"]
        [dependency-groups]
        test = ["pytest"]
        [tool.hatch.envs]
        test.dependencies = ["pytest"]
        default.scripts.check = "pytest"
    """
    empty = dict.fromkeys(
        ["requirements.txt", "requirements/_tests.txt", "docs/requirements.txt", "constraints.txt"], ""
    )
    others = {"tox.ini": "[testenv]\ncommands = pytest", "environment-dev.yml": "dependencies: []", "Pipfile": "["}
    declare({"pyproject.toml": PROJECT + pyproject, **empty, **others})
    assert find_sources(project.root) == [
        ("pyproject.toml", ""),
        ("pyproject.toml[docs]", "docs"),
        ("pyproject.toml:test", "test"),
        ("pyproject.toml:hatch.test", "test"),
        ("pyproject.toml:default", "test"),
        ("tox.ini", "test"),
        ("requirements.txt", ""),
        ("requirements/_tests.txt", "tests"),
        ("docs/requirements.txt", "docs"),
        ("environment-dev.yml", "dev"),
    ]


@pytest.mark.parametrize(
    ("pyproject", "files", "expected"),
    [
        (PROJECT, "train.py models/net.py configs/a.yaml serving/app.py", False),
        (PROJECT + SETUPTOOLS, "models/__init__.py configs/a.yaml", False),
        (PROJECT + SETUPTOOLS + '[tool.setuptools]\npackages = ["models"]', "models/a.py configs/a.yaml", True),
        (PROJECT, "train.py", False),
        (PROJECT, "mine/__init__.py tests/test_a.py docs/index.md", True),
        (PROJECT + SETUPTOOLS, "src/demo/__init__.py configs/a.yaml", True),
        (PROJECT + HATCHLING, "train.py", False),
        (PROJECT + HATCHLING, "src/mine/__init__.py", True),
        (PROJECT + HATCHLING + "[tool.uv]\npackage = false", "mine/__init__.py", False),
        (POETRY + "package-mode = false", "mine/__init__.py", False),
        (POETRY, "mine/__init__.py", True),
        ("[tool.ruff]\nline-length = 100", "mine/__init__.py setup.cfg", False),
    ],
)
def test_only_a_package_is_installable(project, declare, pyproject, files, expected):
    declare({"pyproject.toml": pyproject, **dict.fromkeys(files.split(), "")})
    assert is_installable(project.root) is expected


def test_a_tox_environment_that_skips_the_package_has_no_extras(declare):
    tox = "[testenv]\nextras = test\n[testenv:lint]\nskip_install = True\ndeps = ruff"
    declarations = declare({"pyproject.toml": PROJECT + 'optional-dependencies.test = ["six"]', "tox.ini": tox})
    assert texts(declarations.for_cell(cell("tox.ini")).dependencies) == ["six"]
    assert texts(declarations.for_cell(cell("tox.ini:lint")).dependencies) == ["ruff"]


def test_a_tox_file_without_environments_is_not_read_as_a_requirement_file(declare):
    with pytest.raises(ProjectError, match=r"tox\.ini declares none"):
        declare({"tox.ini": "[flake8]\nmax-line-length = 100"}).read("tox.ini")


def test_an_editable_git_requirement_warns_that_it_is_not_installed_as_editable(declare):
    declarations = declare({"requirements.txt": "-e git+https://h.invalid/a.git#egg=lib"})
    assert "lib is built and installed, not editable" in declarations.read("requirements.txt").warnings[0]


@pytest.mark.parametrize("command", ["python -m pip install --upgrade pip", "pip install -e ."])
def test_a_tox_command_that_installs_nothing_new_causes_no_warning(declare, command):
    assert not declare({"tox.ini": f"[testenv]\ncommands_pre = {command}"}).for_cell(cell("tox.ini")).warnings
