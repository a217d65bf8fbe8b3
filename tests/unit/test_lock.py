"""These tests use the real uv and a package index on loopback."""

import difflib
import hashlib
import json
import shutil
from pathlib import Path

import pytest

from dlc_matrix.locking.lockfile import read_lock, render_lock
from support.index import Index, closed_port

# The Python version is exact, so conda-forge is not contacted.
DEFAULTS = '[defaults]\npython = "3.12.4"\nplatform = "x86_64"\n'
CELL = "py3.12.4"
LINUX = "manylinux_2_17_x86_64"

pytestmark = pytest.mark.usefixtures("only_this_index")


def lock(project, table, *words, exits=0, **env):
    project.matrix(f"{DEFAULTS}[[matrix]]\n{table}")
    return project.cli("lock", *words, exits=exits, **env)


def test_each_cell_is_resolved_for_its_own_python_and_platform(project, index):
    index.add("lib", "1.0.0", requires=["old; python_version < '3.8'", "arm; platform_machine == 'aarch64'"])
    index.add("lib", "2.0.0", python=">=3.10")
    index.add("old", "1.0.0")
    index.add("arm", "1.0.0")
    lock(
        project,
        'packages = { lib = "latest" }\none-of = [{ python = "3.6.15", platform = "aarch64" }, { python = "3.12.4" }]',
    )
    assert project.pins("py3.6.15").items() >= {"lib": "1.0.0", "old": "1.0.0", "arm": "1.0.0"}.items()
    assert project.pins(CELL)["lib"] == "2.0.0"


def test_the_lock_holds_the_hashes_of_usable_files_and_no_address(project, index):
    for tag in (f"cp312-cp312-{LINUX}", f"cp311-cp311-{LINUX}", "cp312-cp312-win_amd64"):
        index.add("lib", "1.0.0", tag=tag)
    lock(project, 'packages = { lib = "1" }\nenv = { A = [1, 2] }')
    sha = hashlib.sha256(index.files[f"/simple/lib-1.0.0-cp312-cp312-{LINUX}.whl"]).hexdigest()
    lines = [line for line in project.lock_text.splitlines() if line.startswith('"lib==')]
    assert lines == [f'"lib==1.0.0"."cp312-cp312-{LINUX}" = "sha256:{sha}"']
    assert project.lock_text.count("[[resolutions]]") == 1
    assert "127.0.0.1" not in project.lock_text


def test_new_releases_change_nothing_until_upgrade(project, index):
    index.add("lib", "1.0.0", requires=["dep"])
    index.add("dep", "1.0.0")
    lock(project, 'packages = { lib = "latest" }')
    before = project.lock_text
    index.add("lib", "2.0.0", requires=["dep"])
    index.add("dep", "2.0.0")
    index.requests.clear()
    project.cli("lock")
    assert (project.lock_text, index.requests) == (before, [])
    moves = [line for line in project.cli("lock", "--upgrade").stderr.splitlines() if "moved" in line]
    assert moves == [f"{CELL}: lib moved from 1.0.0 to 2.0.0"]
    assert project.pins(CELL).items() >= {"lib": "2.0.0", "dep": "2.0.0"}.items()
    assert "lib==1.0.0" not in project.lock_text


def test_a_new_requirement_changes_only_the_pins_that_it_must(project, index):
    index.add("lib", "1.0.0", requires=["dep"])
    index.add("dep", "1.0.0")
    index.add("extra", "1.0.0")
    lock(project, 'packages = { lib = "latest" }')
    before = project.lock_text.splitlines()
    index.add("lib", "2.0.0")
    index.add("dep", "2.0.0")
    lock(project, 'packages = { lib = "latest", extra = "1.0.0" }')
    changes = [line for line in difflib.ndiff(before, project.lock_text.splitlines()) if line[0] in "+-"]
    changes = [line for line in changes if "checksum" not in line]
    assert len(changes) == 3
    assert all(line.startswith("+") and "extra==1.0.0" in line for line in changes)


def test_upgrading_one_cell_leaves_no_other_stale(project, index):
    index.add("lib", "1.0.0")
    index.add("other", "1.0.0", "2.0.0")
    lock(project, 'packages = { lib = "latest", other = ["1", "2"] }')
    index.add("lib", "2.0.0")
    project.cli("lock", "--upgrade", "*other1")
    assert project.pins(f"{CELL}-other2")["lib"] == "2.0.0"
    project.cli("build", "--locked", exits=3)  # no engine, but no stale lock either


def test_cells_that_left_the_matrix_leave_the_lock(project, index):
    index.add("lib", "1.0.0", "2.0.0")
    lock(project, 'packages = { lib = ["1", "2"] }')
    lock(project, 'packages = { lib = ["2"] }')
    assert "lib==1" not in project.lock_text
    assert "lib 1 " not in project.lock_text


def test_locked_refuses_a_stale_lock_and_leaves_it(project, index):
    index.add("lib", "1.0.0", "2.0.0")
    lock(project, 'packages = { lib = "1.0.0" }')
    before = project.lock_text
    project.matrix(f'{DEFAULTS}[[matrix]]\npackages = {{ lib = "2.0.0" }}')
    assert "is stale for 1 cell" in project.cli("run", "--locked", exits=2).stderr
    assert project.lock_text == before
    assert not (project.root / "reports").exists()


def test_an_axis_is_never_downgraded_and_its_conflict_fails_only_one_cell(project, index):
    index.add("transformers", "4.0.0", "5.0.0")
    index.add("plugin", "1.0.0", requires=["transformers<5"])
    index.add("bystander", "1.0.0")
    table = 'transformers = ["4", "latest"]\npackages = { plugin = "1.0.0", bystander = "1" }'
    errors = lock(project, table, exits=1).stderr
    assert (
        f'error: {CELL}-transformers-latest: transformers = "latest" (matrix.toml:5, which is 5.0.0 here) and '
        'packages.plugin = "1.0.0" (matrix.toml:6) cannot be installed together on Python 3.12.4'
    ) in errors
    assert "bystander" not in errors
    assert project.pins(f"{CELL}-transformers4")["transformers"] == "4.0.0"
    project.cli("build", "--locked", exits=3)


def test_a_stored_conflict_is_resolved_when_the_index_changes(project, index):
    assert "cannot be installed on" in lock(project, 'packages = { lib = "latest" }', exits=1).stderr
    index.add("lib", "1.0.0")
    project.cli("lock")
    assert project.pins(CELL)["lib"] == "1.0.0"


def test_latest_is_the_newest_that_the_framework_allows(project, index):
    index.add("torch", "2.3.0", "2.8.0")
    index.add("transformers", "4.50.0", requires=["torch>=2.0; extra == 'torch'"])
    index.add("transformers", "5.0.0", requires=["torch>=2.4; extra == 'torch'"])
    lock(project, 'torch = ["2.3.0", "latest"]\ntransformers = "latest"')
    assert project.pins(f"torch2.3.0-{CELL}-transformers-latest")["transformers"] == "4.50.0"
    assert project.pins(f"torch-latest-{CELL}-transformers-latest")["transformers"] == "5.0.0"


def test_rules_see_the_locked_choice_without_the_network(project, index):
    index.add("lib", "1.0.0", "2.0.0")
    lock(project, 'packages = { lib = ["1", "latest"] }\nexclude = [{ lib = ">=2" }]')
    plan = project.cli("plan", "--json", UV_DEFAULT_INDEX=f"http://127.0.0.1:{closed_port()}")
    assert [cell["id"] for cell in json.loads(plan.stdout)["cells"]] == [f"{CELL}-lib1"]


def test_none_keeps_a_package_out(project, index):
    index.add("lib", "1.0.0", requires=["dep"])
    index.add("dep", "1.0.0")
    lock(project, 'packages = { lib = "1", dep = "none" }')
    assert "dep" not in project.pins(CELL)


def test_as_of_does_not_apply_to_exact_pins_or_pytest(project, index):
    index.add("dep", "1.0.0")
    for name in ("dep", "pytest"):
        index.add(name, "2.0.0", day="2024-01-16")
    index.add("lib", "1.0.0", requires=["dep"], day="2025-01-01")
    lock(project, 'packages = { lib = "1.0.0" }\nas-of = "2024-01-15"')
    assert project.pins(CELL).items() >= {"lib": "1.0.0", "dep": "1.0.0", "pytest": "2.0.0"}.items()
    lock(project, 'packages = { lib = "1.0.0" }\nas-of = "2024-01-16"')
    assert project.pins(CELL)["dep"] == "2.0.0"


def test_an_unreachable_index_is_a_host_error_and_keeps_the_lock(project, index):
    index.add("lib", "1.0.0")
    lock(project, 'packages = { lib = "latest" }')
    before = project.lock_text
    errors = project.cli("lock", "--upgrade", exits=3, UV_DEFAULT_INDEX=f"http://127.0.0.1:{closed_port()}").stderr
    assert "is unreachable" in errors
    assert project.lock_text == before


def test_a_rejected_login_is_not_a_conflict_and_is_not_printed(project):
    with Index(login="me:right") as private:
        errors = lock(project, "", exits=3, UV_DEFAULT_INDEX=f"http://me:wrong-word@{private.host}/simple").stderr
    assert "check its credentials" in errors
    assert "wrong-word" not in errors


def test_the_users_constraints_do_not_affect_the_lock(project, index):
    index.add("lib", "1.0.0", "2.0.0")
    constraints = str(project.write("constraints.txt", "lib<2"))
    lock(project, 'packages = { lib = "latest" }', UV_CONSTRAINT=constraints, UV_RESOLUTION="lowest")
    assert project.pins(CELL)["lib"] == "2.0.0"


class TestCudaBuilds:
    ID = f"torch2.8.0-cuda12.6-{CELL}"

    @pytest.fixture(autouse=True)
    def builds(self, index):
        index.add("torch", "2.8.0", "2.9.0", requires=["nvidia-cuda-runtime-cu12"])
        index.add("nvidia-cuda-runtime-cu12", "12.8.90")
        index.add("torchvision", "0.23.0")
        index.add("timm", "1.0.0", requires=["torchvision"])
        index.add("torch", "2.8.0+cu126", at="whl/cu126")
        index.add("torchvision", "0.23.0+cu126", at="whl/cu126")
        index.add("timm", "9.0.0", at="whl/cu126")

    def table(self, root, torch="2.8.0", rest=""):
        return f'torch = "{torch}"\ncuda = "12.6"\nindexes = {{ pytorch = "{root}/whl" }}\n{rest}'

    def test_only_torch_and_its_family_come_from_the_cuda_index(self, project, index):
        lock(project, self.table(index.root, "latest", 'packages = { timm = "latest" }'))
        assert project.pins(f"torch-latest-cuda12.6-{CELL}").items() >= {
            ("torch", "2.8.0+cu126 from pytorch/cu126"),
            ("torchvision", "0.23.0+cu126 from pytorch/cu126"),
            ("timm", "1.0.0"),
        }

    def test_a_nightly_and_its_triton_come_from_the_nightly_index(self, project, index):
        nightly = {"at": "whl/nightly/cu126"}
        index.add("torch", "2.99.0.dev20260101+cu126", requires=["pytorch-triton==3.9.0+git1", "timm"], **nightly)
        index.add("torchvision", "0.99.0.dev20260101+cu126", **nightly)
        index.add("pytorch-triton", "3.9.0+git1", **nightly)
        index.add("timm", "9.0.0", **nightly)
        lock(project, self.table(index.root, "nightly"))
        assert project.pins(f"torch-nightly-cuda12.6-{CELL}").items() >= {
            ("torch", "2.99.0.dev20260101+cu126 from pytorch/nightly/cu126"),
            ("torchvision", "0.99.0.dev20260101+cu126 from pytorch/nightly/cu126"),
            ("pytorch-triton", "3.9.0+git1 from pytorch/nightly/cu126"),
            ("timm", "1.0.0"),
        }

    def test_a_release_never_replaces_a_nightly(self, project):
        lock(project, self.table(f"http://127.0.0.1:{closed_port()}", "nightly", "substitutes = true"), exits=3)

    def test_another_cuda_build_is_not_used_without_substitutes(self, project):
        errors = lock(project, self.table(f"http://127.0.0.1:{closed_port()}"), exits=3).stderr
        assert 'for cuda = "12.8", not "12.6"' in errors

    def test_a_substitute_is_reported_and_is_stale_under_strict(self, project, index):
        dead = self.table(f"http://127.0.0.1:{closed_port()}", rest="substitutes = true")
        assert "cuda: wanted 12.6, got 12.8" in lock(project, dead).stderr
        assert "only a substitute" in project.cli("build", "--strict", "--locked", exits=2).stderr
        lock(project, self.table(index.root))
        assert project.pins(self.ID)["torch"] == "2.8.0+cu126 from pytorch/cu126"


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda text: text.replace("[files]", "[files"), "restore it from version control"),
        (lambda text: text.replace("format = 1", "format = 2"), "upgrade dlc-matrix"),
        (lambda text: text.replace("sha256:", "sha256: --pre "), "is damaged"),
    ],
)
def test_a_lock_that_cannot_be_read_is_left_alone(project, damage, words):
    lock(project, "")
    damaged = damage(project.lock_text)
    project.write("matrix.lock", damaged)
    assert words in project.cli("lock", exits=2).stderr
    assert project.lock_text == damaged


def test_a_format_1_lock_loads_without_loss(tmp_path):
    stored = Path(shutil.copy(Path(__file__).with_name("formats") / "1/matrix.lock", tmp_path))
    assert render_lock(read_lock(stored)) == stored.read_text()
