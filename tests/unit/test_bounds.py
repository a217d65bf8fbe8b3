"""Locked versions stay within the project's bounds and the known limits."""

import json
import tomllib

import pytest
from packaging.specifiers import Specifier, SpecifierSet

from dlc_matrix.catalog.tables import read_table
from support.index import closed_port

pytestmark = pytest.mark.usefixtures("only_this_index")

OFFLINE = {"UV_DEFAULT_INDEX": f"http://127.0.0.1:{closed_port()}"}


@pytest.fixture
def lock(project, index):
    index.add("six", "1.10.0", "1.14.0", "1.15.0", "1.16.0", "1.17.0")
    index.add("numpy", "1.24.0", "1.26.4", "2.0.0", "2.3.0")
    index.add("torch", "2.1.0", "2.3.0", "2.6.0", "2.8.0")

    def run(dependencies, table, *arguments, exits=0, more=""):
        project.write(
            "pyproject.toml",
            f'[build-system]\nrequires = ["setuptools"]\n[project]\nname = "mine"\nversion = "1"\n'
            f"dependencies = {json.dumps(dependencies)}\n{more}",
        )
        project.matrix(f'[defaults]\npython = "3.11.9"\nplatform = "x86_64"\nproject = "."\n[[matrix]]\n{table}')
        output = project.cli("lock", *arguments, exits=exits).stderr
        if exits == 0:  # the lock must be enough, without the index
            assert "unchanged" in project.cli("lock", **OFFLINE).stderr
        return output

    return run


def locked(project, name):
    resolutions = tomllib.loads(project.lock_text)["resolutions"]
    pins = (pin.split("==") for resolution in resolutions for pin in resolution.get("packages", ()))
    return sorted(version for package, version in pins if package == name)


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ('"latest"', ["1.16.0"]),
        ('">=1.10"', ["1.16.0"]),
        ('"oldest"', ["1.14.0"]),
        ('"oldest>=1.15"', ["1.15.0"]),
        ('{ range = ">=1.10", pick = "ends" }', ["1.14.0", "1.16.0"]),
        ('{ range = ">=1.10", pick = "minors" }', ["1.14.0", "1.15.0", "1.16.0"]),
        ('{ range = ">=1.10", pick = "all" }', ["1.14.0", "1.15.0", "1.16.0"]),
        ('["oldest", "latest"]\nignore-bounds = ["six"]', ["1.14.0", "1.17.0"]),
    ],
)
def test_inexact_versions_stay_within_the_bounds(project, lock, value, expected):
    lock(["six>=1.14,<1.17"], f"packages.six = {value}")
    assert locked(project, "six") == expected


def test_a_version_that_was_held_back_names_the_bound(lock):
    output = lock(["six>=1.14,<1.17"], 'packages.six = "latest"')
    assert "six is 1.16.0, not 1.17.0: held back by six<1.17,>=1.14 (pyproject.toml)" in output


@pytest.mark.parametrize("value", ["1.17.0", "1.17"])
def test_a_version_outside_the_bounds_is_a_conflict(lock, value):
    assert "ignore-bounds" in lock(["six>=1.14,<1.17"], f'packages.six = "{value}"', exits=1)


def test_a_bound_counts_only_where_its_marker_holds(project, lock):
    lock(["six<1.15; python_version < '3.10'", "six<1.17; sys_platform == 'linux'"], 'packages.six = "latest"')
    assert locked(project, "six") == ["1.16.0"]


def test_oldest_needs_a_lower_bound(project, lock):
    assert '"oldest>=1.0"' in lock(["six<2"], 'packages.six = "oldest"', exits=2)
    assert not (project.root / "matrix.lock").exists()


def test_oldest_skips_releases_without_a_wheel_for_the_cell(project, index, lock):
    index.add("native", "1.0.0", tag="cp39-cp39-manylinux_2_17_x86_64")
    index.add_source("native", "1.1.0", {"setup.py": "raise SystemExit(1)"})
    index.add("native", "1.2.0", "1.3.0", tag="cp311-cp311-manylinux_2_17_x86_64")
    lock(["native>=1"], 'packages.native = "oldest"')
    assert locked(project, "native") == ["1.2.0"]


def test_oldest_and_latest_respect_the_bounds_of_a_dependency(project, index, lock):
    index.add("plugin", "1.0.0", requires=["six>=1.15,<1.17"])
    output = lock(["six>=1.10", "plugin==1.0.0"], 'packages.six = ["oldest", "latest"]')
    assert locked(project, "six") == ["1.15.0", "1.16.0"]
    assert "six is 1.16.0, not 1.17.0: held back by plugin==1.0.0 (pyproject.toml)" in output


def test_the_framework_version_respects_the_bounds_of_a_dependency(project, index, lock):
    index.add("kernels", "1.0.0", requires=["torch==2.6.0"])
    lock(["kernels"], 'torch = "latest"')
    assert locked(project, "torch") == ["2.6.0"]


def test_oldest_and_latest_follow_a_change_of_bounds(project, lock):
    table = 'torch = ["oldest", "latest"]'
    lock(["torch>=2.3,<2.7"], table)
    assert locked(project, "torch") == ["2.3.0", "2.6.0"]
    lock(["torch>=2.6,<2.9"], table)
    assert locked(project, "torch") == ["2.6.0", "2.8.0"]


def test_a_new_dependency_does_not_upgrade_latest(project, index, lock):
    lock(["six"], 'packages.six = "latest"')
    index.add("six", "2.0.0")
    lock(["six", "numpy"], 'packages.six = "latest"')
    assert locked(project, "six") == ["1.17.0"]


def test_an_override_never_replaces_an_axis(project, index, lock):
    index.add("plugin", "1.0.0", requires=["six<1.14"])
    override = '[tool.uv]\noverride-dependencies = ["six>=1.15,<1.17"]'
    lock(["plugin"], 'packages.six = ["1.14.0", "oldest", "latest"]', more=override)
    assert locked(project, "six") == ["1.14.0", "1.15.0", "1.16.0"]


class TestKnownLimits:
    @pytest.mark.parametrize(("dependencies", "axis"), [(["numpy"], ""), ([], 'packages.numpy = "latest"')])
    def test_an_old_torch_gets_numpy_1_with_a_note(self, project, lock, dependencies, axis):
        output = lock(dependencies, f'torch = ["2.1.0", "2.3.0"]\n{axis}')
        assert project.pins("torch2.1.0-py3.11.9")["numpy"] == "1.26.4"
        assert project.pins("torch2.3.0-py3.11.9")["numpy"] == "2.3.0"
        assert output.count("applied the known limit numpy<2 for torch 2.1.0") == 1

    def test_oldest_moves_up_when_the_project_rules_the_limit_out(self, project, lock):
        lock(["torch>=2.1", "numpy>=2"], 'torch = "oldest"')
        assert locked(project, "torch") == ["2.3.0"]

    def test_exact_versions_win_with_a_warning(self, project, lock):
        assert "warning: " in lock([], 'torch = "2.1.0"\npackages.numpy = "2.0.0"')
        assert locked(project, "numpy") == ["2.0.0"]

    def test_lowest_direct_keeps_the_floor_and_limits_the_rest(self, project, index, lock):
        index.add("pandas", "1.5.0", "2.3.0", requires=["numpy"])
        lock(["pandas>=1.5"], 'resolution = "lowest-direct"')
        assert (locked(project, "pandas"), locked(project, "numpy")) == (["1.5.0"], ["1.26.4"])

    def test_a_package_that_is_old_by_accident_is_upgraded(self, project, index, lock):
        index.add("fsspec", "2025.1.0", "2026.1.0")
        index.add("pyarrow", "20.0.0", "27.0.0")
        index.add("loader", "1.0.0", requires=["fsspec"])
        index.add("wrapper", "1.0.0", requires=["datasets"])
        index.add("datasets", "2.14.4", requires=["fsspec", "pyarrow"])
        index.add("datasets", "4.0.0", requires=["fsspec<2026", "pyarrow"])
        lock(["loader", "wrapper"], "")
        assert (locked(project, "datasets"), locked(project, "pyarrow")) == (["4.0.0"], ["27.0.0"])

    def test_an_indirect_transformers_supports_the_cells_torch(self, project, index, lock):
        index.add("transformers", "4.57.0", "5.20.0")
        lock(["transformers"], 'torch = "2.3.0"')
        assert locked(project, "transformers") == ["4.57.0"]

    @pytest.mark.parametrize("table", ["limits", "companions"])
    def test_every_known_limit_applies_in_both_directions(self, table):
        for row in read_table(table):
            assert Specifier(row["when"]).operator in ("<", ">=", "==")
            assert len(SpecifierSet(row["allowed"])) > 0


class TestCompanions:
    @pytest.fixture(autouse=True)
    def releases(self, index):
        index.add("torchaudio", "2.6.0", requires=["torch==2.6.0"])
        index.add("torchaudio", "2.8.0", requires=["torch==2.8.0"])
        index.add("torchaudio", "2.11.0")
        index.add("torchcodec", "0.2.1", "0.7.0", "0.11.0")
        index.add("speech", "1.0.0", requires=["torchaudio", "torchcodec"])

    @pytest.mark.parametrize(
        ("dependencies", "axes"),
        [
            (["torchaudio", "torchcodec"], ""),
            (["speech"], ""),
            ([], 'packages = { torchaudio = "latest", torchcodec = "oldest" }'),
        ],
    )
    def test_companion_packages_match_torch_however_they_are_requested(self, project, lock, dependencies, axes):
        assert "warning" not in lock(dependencies, f'torch = ["2.6.0", "2.8.0"]\n{axes}')
        for torch, codec in (("2.6.0", "0.2.1"), ("2.8.0", "0.7.0")):
            assert project.pins(f"torch{torch}-py3.11.9").items() >= {"torchaudio": torch, "torchcodec": codec}.items()

    def test_a_pinned_companion_holds_the_latest_torch_back(self, project, lock):
        lock(["torchcodec==0.2.1"], 'torch = "latest"')
        assert locked(project, "torch") == ["2.6.0"]

    def test_tf_keras_matches_tensorflow(self, project, index, lock):
        index.add("tensorflow", "2.14.1")
        index.add("tf-keras", "2.14.1", "2.15.0")
        lock(["tf-keras"], 'tensorflow = "2.14.1"')
        assert locked(project, "tf-keras") == ["2.14.1"]

    def test_companion_packages_come_from_the_torch_index_or_the_lock_warns(self, project, index, lock):
        for name, version in (("torch", "2.8.0"), ("torchaudio", "2.8.0"), ("torchcodec", "0.7.0")):
            index.add(name, f"{version}+cu126", at="whl/cu126")
        index.add("xformers", "0.0.32.post2")
        output = lock(["speech", "xformers"], f'torch = "2.8.0"\ncuda = "12.6"\nindexes.pytorch = "{index.root}/whl"')
        assert locked(project, "torchcodec") == ["0.7.0+cu126 from pytorch/cu126"]
        assert locked(project, "torchaudio") == ["2.8.0+cu126 from pytorch/cu126"]
        assert "xformers 0.0.32.post2 is the default index's build" in output
