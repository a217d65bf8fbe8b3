import io
import os
import tarfile

import pytest

from dlc_matrix.errors import UsageError
from dlc_matrix.host.indexes import Indexes, find_conda_forge, load_user_indexes
from dlc_matrix.host.network import Network
from dlc_matrix.host.snapshot import select_contents, write_snapshot
from dlc_matrix.runtimes.streams import unpack_results
from support.project import Project


def snapshot(root, tmp_path):
    write_snapshot(root, select_contents(root, [root / "out"]), tmp_path / "source.tar", directory="w")
    with tarfile.open(tmp_path / "source.tar") as tar:
        return sorted(member.name[2:] for member in tar if not member.isdir())


def test_a_snapshot_over_the_limit_is_refused_before_anything_is_copied(project, tmp_path):
    os.truncate(project.write("data/weights.bin", ""), 5 * 2**30)
    with pytest.raises(UsageError, match="limit of 4 GiB, most of it in data"):
        snapshot(project.root, tmp_path)
    assert not (tmp_path / "source.tar").exists()


@pytest.mark.parametrize("kind", ["repository", "subfolder", "plain folder", "ignored folder"])
def test_the_snapshot_is_what_git_does_not_ignore(project, tmp_path, kind):
    inner = Project(project.root / "inner")
    for name in ("a.py", "big.bin", "build/x", "out/junit.xml", "sub/keep.bin", "sub/é ü.py"):
        inner.write(name, "")
    inner.write(".gitignore", "*.bin\nbuild/\n")
    inner.write("sub/.gitignore", "!keep.bin\n")
    inner.write(".venv", ".tox/matrix\n")
    (inner.root / "link").symlink_to("/etc/passwd")
    os.mkfifo(inner.root / "pipe")
    if kind != "plain folder":
        (inner if kind == "repository" else project).git("init")
        project.write(".gitignore", "inner/" if kind == "ignored folder" else "")
    expected = [".gitignore", "a.py", "link", "sub/.gitignore", "sub/keep.bin", "sub/é ü.py"]
    assert snapshot(inner.root, tmp_path) == expected


def test_a_tracked_file_is_copied_even_if_a_rule_ignores_it(project, tmp_path):
    project.write(".gitignore", "data/")
    project.write("data/tracked", "")
    project.write("data/untracked", "")
    project.git("init")
    project.git("add", "--force", "data/tracked")
    assert snapshot(project.root, tmp_path) == [".gitignore", "data/tracked"]


def test_only_regular_files_under_artifacts_are_extracted(tmp_path):
    class Output:
        def __init__(self):
            self.events = []
            self.event, self.log = self.events.append, lambda data: None

    archive, output = io.BytesIO(), Output()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        link = tarfile.TarInfo("results/artifacts/link")
        link.type, link.linkname = tarfile.SYMTYPE, str(tmp_path)
        tar.addfile(link)
        for name in ("events.jsonl", "artifacts/a/b", "artifacts/../../escaped", "junit.xml"):
            member = tarfile.TarInfo(f"results/{name}")
            member.size = 4
            tar.addfile(member, io.BytesIO(b"1\n2\n"))
    unpack_results([archive.getvalue()], 2, output, tmp_path / "cell/artifacts")
    assert [str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*") if not path.is_dir()] == [
        "cell/artifacts/a/b"
    ]
    assert output.events == [b"2\n"]


def test_indexes_come_from_pip_and_uv_in_order(project):
    environ = {"HOME": str(project.root), "UV_INDEX_MY_CO_USERNAME": "me", "UV_INDEX_MY_CO_PASSWORD": "p@ss"}
    project.write(
        ".config/pip/pip.conf", "[global]\nindex-url = https://pip/%20\nextra_index_url =\n  https://a\n  https://b"
    )
    assert load_user_indexes(environ, project.root) == Indexes("https://pip/%20", ("https://a", "https://b"))
    project.write("pyproject.toml", '[[tool.uv.index]]\nname = "my-co"\nurl = "https://uv"\ndefault = true')
    assert load_user_indexes(environ, project.root).default == "https://me:p%40ss@uv"
    assert load_user_indexes(environ | {"PIP_INDEX_URL": "https://env"}, project.root).default == "https://env"


def test_conda_forge_follows_the_users_channel_alias(project):
    project.write(".condarc", "channel_alias: 'https://mirror/conda/'\n")
    assert find_conda_forge({"HOME": str(project.root)}) == "https://mirror/conda/conda-forge"


def test_certificates_from_every_tool_make_one_bundle(project, monkeypatch):
    def block(word):
        return f"-----BEGIN CERTIFICATE-----\n{word}\n-----END CERTIFICATE-----\n"

    monkeypatch.setenv("PIP_CERT", str(project.write("pip.pem", block("one") + "PRIVATE WORDS")))
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(project.write("requests.pem", block("one") + block("two"))))
    bundle = Network.from_environment(project.root).certificates.read_text()
    assert (bundle.count(block("one")), bundle.count(block("two")), "PRIVATE" in bundle) == (1, 1, False)
