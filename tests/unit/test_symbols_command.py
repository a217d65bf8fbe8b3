"""The `api` command, against an index of small wheels."""

import json
import os

import pytest

from support.index import Index, closed_port

pytestmark = pytest.mark.usefixtures("only_this_index")

DYNAMIC = "import os\nglobals().update(os.environ)\n"


def publish(index, releases, **options):
    for version, text in releases.items():
        index.add("lib", version, files={"lib/__init__.py": text}, **options)


def ask(project, *arguments, **env):
    return json.loads(project.cli("api", "lib", *arguments, "--json", **env).stdout)


def summarize(answer):
    spans = [(span["first"], span["last"]) for span in answer["present"]]
    return spans, answer["added_in"], answer["removed_in"], answer["unknown"]


def list_downloads(index):
    return {path.rpartition("/")[2] for path in index.requests if not path.endswith("/")}


def test_a_name_that_leaves_and_comes_back(project, index):
    publish(index, {"1.0": "a = 1", "1.1": "a = b = 1", "2.0": "b = 1", "2.1": "a = c = 1"})
    assert summarize(ask(project, "lib.a")) == ([("1.0", "1.1"), ("2.1", "2.1")], "2.1", None, None)
    assert summarize(ask(project, "lib.b")) == ([("1.1", "2.0")], "1.1", "2.1", None)
    assert summarize(ask(project, "lib")) == ([("1.0", "2.1")], None, None, None)
    assert summarize(ask(project, "lib.d")) == ([], None, None, None)
    assert project.cli("api", "lib", "lib.b").stdout.splitlines() == [
        "lib.b was removed in lib 2.1",
        "    absent   1.0",
        "    present  1.1 to 2.0",
        "    absent   2.1",
        "read 4 of 4 releases",
    ]


def test_the_progress_counts_one_symbol_in_the_singular(project, index):
    publish(index, {"1.0": "a = 1"})
    project.write("train.py", "import lib")
    assert "looking for 1 symbol in" in project.cli("api", "lib").stderr


def test_yanked_releases_and_pre_releases_are_passed_over(project, index):
    publish(index, {"1.0": "a = 1", "2.0rc1": "", "2.0": "", "2.1": ""})
    index.pages["/simple/lib/"][2]["yanked"] = True
    assert ask(project, "lib.a")["removed_in"] == "2.1"


def test_a_long_history_is_sampled_and_its_changes_are_still_exact(project, index):
    versions = [f"1.{minor}.{patch}" for minor in range(8) for patch in range(6)]
    lacking = {"1.2.0", *versions[versions.index("1.5.3") :]}  # The first was put right by the next patch release.
    publish(index, {version: "" if version in lacking else "a = 1" for version in versions})
    answer = ask(project, "lib.a")
    assert summarize(answer) == ([("1.0.0", "1.1.5"), ("1.2.1", "1.5.2")], "1.2.1", "1.5.3", None)
    assert answer["releases_read"] < 24
    assert ask(project, "lib.a", "--every-release")["releases_read"] == 48


@pytest.mark.parametrize(
    ("old", "new", "removed_in"),
    [
        ("a = 1", DYNAMIC, None),  # The name may have moved into the new code.
        (f"{DYNAMIC}a = 1", DYNAMIC, "2.0"),
        ("a = 1", "import os\ndef __getattr__(name): return os.environ[name]", None),
    ],
)
def test_code_that_creates_names_leaves_a_removal_unknown_unless_it_was_there_before(
    project, index, old, new, removed_in
):
    publish(index, {"1.0": old, "2.0": new})
    answer = ask(project, "lib.a")
    assert answer["removed_in"] == removed_in
    assert (answer["notes"] if removed_in else [answer["unknown"]])[0].count("2.0") == 1
    assert ask(project, "lib.never")["unknown"]


def test_a_keyword_that_may_go_into_kwargs_is_unknown(project, index):
    publish(index, {"1.0": "def f(x): pass", "2.0": "def f(**kwargs): return kwargs"})
    assert summarize(ask(project, "lib.f(x=)")) == (
        [("1.0", "1.0")],
        None,
        None,
        "in 2.0, lib.f takes **kwargs, and its source does not name the keyword",
    )


def test_a_base_class_is_followed_into_a_required_package(project, index):
    index.add("base", "1.0", files={"base/__init__.py": "class Module:\n    def eval(self): pass"})
    model = "import base\nclass Model(base.Module):\n    "
    publish(index, {"1.0": f"{model}def eval(self): pass\n    own = 1", "2.0": f"{model}pass"}, requires=["base"])
    assert summarize(ask(project, "lib.Model.eval")) == ([("1.0", "2.0")], None, None, None)
    assert ask(project, "lib.Model.own")["removed_in"] == "2.0"


def test_names_that_are_collected_from_hundreds_of_files(project, index):
    top = 'import sys\nsys.modules[__name__] = _LazyModule(__name__, define_import_structure(here / "models"))'
    models = {f"lib/models/m{n}/modeling.py": f'M{n}Model = 1\n__all__ = ["M{n}Model"]' for n in range(40)}
    odd = {"lib/models/m7/other.py": 'Unrelated = 1\n__all__ = [\n    "Unrelated",\n]'}
    publish(index, {"1.0": "Unrelated = 1"})
    index.add("lib", "2.0", "3.0", files={"lib/__init__.py": top, **models, **odd})
    index.add("lib", "4.0", files={"lib/__init__.py": top, **models})
    assert summarize(ask(project, "lib.M12Model")) == ([("2.0", "4.0")], "2.0", None, None)
    assert summarize(ask(project, "lib.Unrelated")) == ([("1.0", "3.0")], None, "4.0", None)


def test_a_release_without_a_wheel_is_read_from_its_source_archive(project, index):
    publish(index, {"1.0": "", "3.0": "a = 1"})
    index.add_source("lib", "1.5", {"setup.py": "raise SystemExit"})
    index.add_source("lib", "2.0", {"src/lib/__init__.py": "a = 1"})
    answer = ask(project, "lib.a")
    assert answer["added_in"] == "2.0"
    assert answer["notes"] == ["passed over 1.5: no wheel, and no answer in the source archive"]


def test_nothing_of_the_package_runs(project, index, tmp_path):
    marker = tmp_path / "marker"
    write = f"open({str(marker)!r}, 'w')"
    publish(
        index, {"1.0": f"{write}\n__all__ = [{write}]\ndef __getattr__(name):\n    exec({write!r})\n    return {write}"}
    )
    assert ask(project, "lib.a")["unknown"]
    assert not marker.exists()


def test_range_requests_fetch_only_the_files_that_are_needed(project, index):
    index.serves_ranges = True
    index.add("lib", "1.0", files={"lib/__init__.py": "a = 1", "lib/weights.bin": os.urandom(2_000_000)})
    assert ask(project, "lib.a")["present"]
    assert index.bytes_sent < 100_000


def test_the_cache_serves_later_questions_and_survives_damage(project, index, tmp_path):
    publish(index, {"1.0": "a = b = 1", "2.0": ""})
    ask(project, "lib.a")
    index.requests.clear()
    assert ask(project, "lib.b")["removed_in"] == "2.0"
    assert not list_downloads(index)
    publish(index, {"3.0": "b = 1"})
    assert ask(project, "lib.b")["added_in"] == "3.0"
    assert list_downloads(index) == {"lib-3.0-py3-none-any.whl"}
    entries = list((tmp_path / "cache/symbols").glob("format-1/*/*"))
    assert entries
    for entry in entries:
        entry.write_bytes(entry.read_bytes()[:-3])
    assert ask(project, "lib.b")["added_in"] == "3.0"


def test_a_damaged_wheel_is_unknown_until_the_server_has_it_whole(project, index):
    publish(index, {"1.0": "a = 1", "2.0": "a = 1"})
    whole = dict(index.files)
    index.files["/simple/lib-2.0-py3-none-any.whl"] = b"not a zip file"
    assert "lib-2.0-py3-none-any.whl is damaged" in ask(project, "lib.a")["unknown"]
    index.files.update(whole)
    assert ask(project, "lib.a")["unknown"] is None


def test_the_matrix_s_index_is_used_with_its_login(project):
    with Index(login="me:secret") as private:
        publish(private, {"1.0": "a = 1"})
        [file] = private.pages["/simple/lib/"]
        file["url"] = f"http://{private.host}{file['url']}"
        project.matrix(
            f'[defaults]\nindexes = {{ pypi = "http://{private.host}/simple" }}\n[[matrix]]\npython = "3.11"'
        )
        assert "401" in project.cli("api", "lib", "lib.a", exits=3).stderr
        (project.root / "matrix.toml").unlink()
        assert ask(project, "lib.a", UV_DEFAULT_INDEX=private.url)["present"]
        private.files.clear()
        error = project.cli("api", "lib", "lib.a", exits=3, UV_DEFAULT_INDEX=private.url, DLC_MATRIX_CACHE="new").stderr
    assert "cannot download" in error
    assert "secret" not in error


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["lib", "lib.f(x=1)"], "is not a symbol"),
        (["lib", "lib..a"], "is not a symbol"),
        (["lib", ""], "is not a symbol"),
        (["lib", "a" * 400], "at most 300 characters"),
        (["../lib", "lib.a"], "is not the name of a package"),
        (["sklearn", "sklearn.a"], 'did you mean "scikit-learn"?'),
        (["lib", "--path", "nowhere"], "nowhere has none of the Python files"),
        (["lib", "lib.a", "--path", "."], "cannot go with a SYMBOL"),
        (["lib", "-f", "other.toml"], "there is no matrix other.toml"),
    ],
)
def test_bad_input_is_refused(project, index, arguments, message):
    publish(index, {"1.0": ""})
    assert message in project.cli("api", *arguments, exits=2).stderr


def test_an_index_that_does_not_answer_is_an_error(project):
    dead = f"http://127.0.0.1:{closed_port()}/simple"
    assert "cannot reach" in project.cli("api", "lib", "lib.a", exits=3, UV_DEFAULT_INDEX=dead).stderr


TRAINER = "class Trainer:\n    def __init__(self, {}): pass\n    def train(self): pass\n"
HISTORY = {
    "1.0": "old = 1\n" + TRAINER.format("a=1"),
    "2.0": "old = 1\n" + TRAINER.format("a=1, b=1"),
    "3.0": "old = new = 1\n" + TRAINER.format("a=1, b=1"),
    "4.0": "new = 1\n" + TRAINER.format("b=1"),
}


def test_a_project_s_range_and_the_names_that_set_its_ends(project, index):
    publish(index, HISTORY)
    project.write(
        "train.py",
        """
        import lib as library
        from lib import Trainer
        class Mine(Trainer):
            def __init__(self):
                super().__init__(b=2)
        trainer = library.Trainer(a=1)
        trainer.train()
        library.misspelt
        """,
    )
    project.write("broken.py", "import lib\n(")
    project.write(".venv/other.py", "from lib import new")
    finished = project.cli("api", "lib")
    assert finished.stdout.splitlines() == [
        "lib>=2.0,<4.0",
        "2.0 to 3.0 lack nothing that the project is known to use",
        "",
        "1.0 lacks:",
        "    lib.Trainer(b=)  train.py:5  in 2.0 to 4.0",
        "",
        "4.0 lacks:",
        "    lib.Trainer(a=)  train.py:6  in 1.0 to 3.0",
        "",
        "left out, because no release has them:",
        "    lib.misspelt  train.py:8",
        "",
        "checked 6 symbols; no test was run",
    ]
    assert "broken.py is left out" in finished.stderr
    answer = ask(project)
    assert (answer["specifier"], answer["oldest"], answer["newest"]) == (">=2.0,<4.0", "2.0", "3.0")
    assert [(one["symbol"], one["used_at"]) for one in answer["upper_bound"]] == [("lib.Trainer(a=)", ["train.py:6"])]


@pytest.mark.parametrize(
    "code",
    [
        "try:\n    from lib import old\nexcept ImportError:\n    from lib import new as old\nold.real",
        "import lib\nvalue = lib.new if hasattr(lib, 'new') else lib.old",
        "import lib\ndef f():\n    if lib.__name__ and LIB_VERSION < 3:\n        return lib.old\n    return lib.new",
        "import lib\n@pytest.mark.skipif(not _LIB_GREATER_3)\ndef test():\n    lib.new",
        "import lib\ndef f(lib):\n    return lib.old",
        "import lib\nlib.old = 1\nprint(lib.old)",
        "from __future__ import annotations\nimport lib\ndef f(x: lib.old): pass",
    ],
)
def test_uses_that_do_not_limit_the_range(project, index, code):
    publish(index, HISTORY)
    project.write("a.py", code)
    assert ask(project)["present"] == [{"first": "1.0", "last": "4.0"}]


def test_names_that_no_release_has_together(project, index):
    publish(index, {"1.0": "old = both = 1", "2.0": "new = both = 1"})
    project.write("a.py", "from lib import old, both")
    project.write("examples/b.py", "from lib import new")
    answer = ask(project)
    assert answer["specifier"] is None
    assert [one["symbol"] for one in answer["conflict"]] == ["lib.old", "lib.new"]
    assert ask(project, "--path", "examples")["specifier"] == ">=2.0"
