"""`support --write` changes one specifier in pyproject.toml, and nothing else."""

import pytest
from packaging.requirements import Requirement

from dlc_matrix.errors import UsageError
from dlc_matrix.projects.editing import RequirementEditor

NEW = ">=2,!=2.5,<3"


def open_editor(path, installed=()):
    def applies(requirement):
        return not requirement.marker or requirement.marker.evaluate({"python_version": "3.11"})

    return RequirementEditor(path, "my-lib", applies, list(map(Requirement, installed)))


def rewrite(tmp_path, text, installed=()):
    path = tmp_path / "pyproject.toml"
    path.write_bytes(text.encode())
    open_editor(path, installed).write(NEW)
    return path.read_bytes().decode()


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ('"my-lib"', f'"my-lib{NEW}"'),
        ("'My_Lib[a, b]~=1.0'", f"'My_Lib[a, b]{NEW}'"),
        ('"my-lib >= 1"', '"my-lib >= 2, != 2.5, < 3"'),
        ('"my-lib (>=1,<2)"', f'"my-lib ({NEW})"'),
        ('"my-lib>=1, <2 ; os_name != \\"\\""', '"my-lib>=2, !=2.5, <3 ; os_name != \\"\\""'),
        ("\"my-lib ; os_name != ''\"", f"\"my-lib{NEW} ; os_name != ''\""),
        ('"""my-lib==1"""', f'"""my-lib{NEW}"""'),
        ("\"my-lib<1; python_version<'3.9'\", 'my-lib'", f"\"my-lib<1; python_version<'3.9'\", 'my-lib{NEW}'"),
    ],
)
def test_only_the_specifier_changes(tmp_path, before, after):
    def make(entry):
        lines = [f"\ufeff# {before}", "x = nan", "[project]", f"keywords=[{before}]", "dependencies  = ["]
        return "\r\n".join([*lines, "\t'my-lib-extra>=1',", f"\t{entry} , # é", "]"])

    assert rewrite(tmp_path, make(before)) == make(after)


@pytest.mark.parametrize(
    "entry",
    [
        '"{}"',
        '{{ version = "{}", extras = ["a"] }}',
        '[{{version="^1.2", python="<3.9"}}, {{version="{}", python=">=3.9"}}]',
    ],
)
def test_poetry_constraints(tmp_path, entry):
    def make(constraint):
        return f'[tool.poetry.dependencies]\nother = "^1.2"\nmy_lib = {entry.format(constraint)}\n'

    assert rewrite(tmp_path, make("^1.2")) == make(NEW)


def test_of_the_extras_only_those_that_the_cell_installs_change(tmp_path):
    text = '[project.optional-dependencies]\nhf = ["my-lib>=1"]\nonnx = ["my-lib<1.5"]\n'
    text += '[dependency-groups]\ntest = ["my-lib", {include-group = "x"}]\n'
    assert rewrite(tmp_path, text, ["my-lib>=1", "my-lib"]) == text.replace(">=1", NEW)
    assert [entry.text for entry in open_editor(tmp_path / "pyproject.toml", [f"my-lib{NEW}"]).kept] == ["my-lib<1.5"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[project]\ndynamic = ["dependencies"]', "found no requirement"),
        ('[project]\ndependencies = ["my-lib @ https://example.invalid/a.whl"]', "from a URL"),
        ('[project]\ndependencies = ["my-lib\\u003e=1"]', "has escapes"),
        ('[project.optional-dependencies]\na = ["my-lib>1"]\nb = ["my-lib<1"]', "cannot choose between"),
        ("[project", "valid TOML"),
    ],
)
def test_a_file_that_cannot_be_edited_is_refused_and_kept(tmp_path, text, message):
    with pytest.raises(UsageError, match=message):
        rewrite(tmp_path, text)
    assert (tmp_path / "pyproject.toml").read_text() == text


def test_a_link_and_the_files_mode_are_kept(tmp_path):
    target, link = tmp_path / "real.toml", tmp_path / "pyproject.toml"
    target.write_text('[project]\ndependencies = ["my-lib"]')
    target.chmod(0o640)
    link.symlink_to(target)
    assert len(open_editor(link).write(NEW)) == 1
    assert (link.is_symlink(), target.stat().st_mode & 0o777, NEW in target.read_text()) == (True, 0o640, True)
    assert open_editor(link).write(NEW) == []
