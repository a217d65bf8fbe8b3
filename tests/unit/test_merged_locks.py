"""A lock that a merge or an edit has made inconsistent is stale, and `lock` repairs it."""

import re

import pytest

pytestmark = pytest.mark.usefixtures("only_this_index")

OLD = "py3.12.4-six1.15"


@pytest.fixture
def locked(project, index):
    index.add("helper", "1.0.0")
    index.add("six", "1.15.0", "1.16.0", requires=["helper"])
    project.matrix('[[matrix]]\npython = "3.12.4"\npackages = { six = ["1.15", "1.16"] }')
    project.cli("lock")
    return project


def edit_pins(text, old, new):
    head, packages, rest = text.partition("packages = [")
    return head + packages + rest.replace(old, new, 1)


def as_first_release(text):
    return re.sub(r"^(rules|checksum) = .*\n", "", text, flags=re.M)


def with_another_pin(text):
    return edit_pins(text, "six==1.15.0", "six==1.16.0")


def with_both_pins(text):
    return edit_pins(text, '"six==1.15.0"', '"six==1.15.0", "six==1.16.0"')


def with_both_entries(text):
    entry = re.search(r"\[\[resolutions\]\].*?\n\n", text, re.S)[0]
    return text.replace(entry, entry + entry.replace('"helper==1.0.0",', ""))


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (with_another_pin, "it pins six==1.16.0, but the cell needs six==1.15.0"),
        (lambda text: as_first_release(with_another_pin(text)), "it pins six==1.16.0, but"),
        (lambda text: as_first_release(with_both_pins(text)), "it pins six more than once"),
        (lambda text: as_first_release(edit_pins(text, '"six==1.15.0",', "")), "it has no pin for six==1.15.0"),
        (lambda text: as_first_release(with_both_entries(text)), "it has two different entries"),
        (lambda text: edit_pins(text, '"helper==1.0.0",', ""), "its pins for this cell were edited or merged"),
        (lambda text: text.replace('= "1.15.0"', '= "1.16.0"'), "it has 1.16.0 as the choice of six 1.15 "),
    ],
)
def test_a_contradiction_is_stale_until_the_cell_is_locked_again(locked, edit, cause):
    pins = locked.pins(OLD)
    locked.write("matrix.lock", edit(locked.lock_text))
    assert f"{OLD}: {cause}" in locked.cli("run", "--locked", exits=2).stderr
    locked.cli("lock")
    assert locked.pins(OLD) == pins
    locked.cli("build", "--locked", exits=3)  # fresh, but there is no engine


def test_locking_another_cell_does_not_approve_the_edit(locked):
    locked.write("matrix.lock", edit_pins(locked.lock_text, '"helper==1.0.0",', ""))
    locked.matrix('[[matrix]]\npython = "3.12.4"\npackages = { six = ["1.15", "1.16"] }\n[[matrix]]\npython = "3.11.9"')
    assert "wrote" in locked.cli("lock", "py3.11.9").stderr
    assert "edited or merged" in locked.cli("build", "--locked", exits=2).stderr


def test_conflict_markers_are_named(project):
    project.matrix("[[matrix]]")
    project.write("matrix.lock", "format = 1\n<<<<<<< HEAD\n=======\n>>>>>>> theirs\n")
    assert "unresolved merge conflict" in project.cli("lock", exits=2).stderr


def test_another_tools_lock_is_left_alone(project):
    project.write("pixi.toml", "[[matrix]]")
    theirs = project.write("pixi.lock", "version: 6\n")
    assert "was not written by dlc-matrix" in project.cli("lock", "-f", "pixi.toml", exits=2).stderr
    assert theirs.read_text() == "version: 6\n"


def test_a_linked_lock_stays_a_link(locked):
    shared = (locked.root / "matrix.lock").rename(locked.root / "shared.lock")
    (locked.root / "matrix.lock").symlink_to("shared.lock")
    locked.matrix('[[matrix]]\npython = "3.12.4"\npackages = { six = ["1.16"] }')
    locked.cli("lock")
    assert (locked.root / "matrix.lock").is_symlink()
    assert OLD not in shared.read_text()
