import itertools
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dlc_matrix.errors import MatrixError, UsageError
from dlc_matrix.matrix.cell import make_cell_id
from dlc_matrix.matrix.selection import Selection
from support.matrices import cells, expanded, only_cell


def ids(text, **chosen):
    return [cell.id for cell in cells(text, **chosen)]


def test_a_table_is_the_product_of_its_lists_without_impossible_cells():
    expansion = expanded("""
        [[matrix]]
        name = "current"
        torch = ["2.8.0", "2.13.0"]
        cuda = ["12.8", "13.0"]
        transformers = ["4.57.6", "latest"]
    """)
    assert [cell.id for cell in expansion.cells] == [
        "current-torch2.8.0-cuda12.8-transformers4.57.6",
        "current-torch2.8.0-cuda12.8-transformers-latest",
        "current-torch2.13.0-cuda13.0-transformers4.57.6",
        "current-torch2.13.0-cuda13.0-transformers-latest",
    ]
    assert len(expansion.dropped) == 4
    assert expansion.dropped[0].reason == (
        "torch 2.8.0 has no build for CUDA 13.0 (it has 12.6, 12.8, 12.9); the nearest is CUDA 12.9"
    )


def test_a_release_newer_than_the_tables_is_never_dropped():
    assert len(cells('[[matrix]]\ntorch = "9.1.0"\ncuda = "19.0"\npython = "3.30"')) == 1


@pytest.mark.parametrize("rest", ['python = "3.6"', 'exclude = [{ torch = "2" }]'])
def test_a_table_left_empty_is_an_error(rest):
    with pytest.raises(MatrixError, match=r"matrix\.toml:1: matrix: this table has no cells left"):
        cells(f'[[matrix]]\ntorch = "2.8.0"\n{rest}')


def test_one_of_moves_its_values_together():
    assert ids("""
        [[matrix]]
        one-of = [{ torch = "2.4.1", cuda = "11.8" }, { torch = "2.8.0", packages = { numpy = "2" } }]
        python = ["3.11", "3.12"]
    """) == [
        "torch2.4.1-cuda11.8-py3.11",
        "torch2.4.1-cuda11.8-py3.12",
        "torch2.8.0-py3.11-numpy2",
        "torch2.8.0-py3.12-numpy2",
    ]


def test_tables_merge_by_key_lists_replace_and_extend_appends():
    [cell] = cells("""
        [defaults]
        tests = ["a"]
        apt = ["git"]
        packages = { numpy = "1", scipy = "1" }
        env = { A = "1", B = 2 }
        [[matrix]]
        tests = ["b"]
        extend-apt = ["curl"]
        packages = { NumPy = "2" }
        [[override]]
        when = { numpy = "2" }
        extend-tests = "c"
        env = { B = true }
        packages = { scipy = "none" }
    """)
    assert (cell.settings.tests, cell.settings.apt) == (("b", "c"), ("git", "curl"))
    assert (list(cell.packages), cell.absent) == (["numpy"], ["scipy"])
    assert cell.env == {"A": "1", "B": "true"}


def test_only_lists_of_packages_and_env_are_in_the_id():
    assert ids('[[matrix]]\npackages = { a = "1", b = ["1.2.3"] }\nenv = { X = "x", MODE = ["fast"] }') == [
        "b1.2.3-MODE-fast"
    ]


def test_an_override_neither_renames_a_cell_nor_is_seen_by_a_later_one():
    [cell] = cells("""
        [[matrix]]
        transformers = "4.6.1"
        [[override]]
        when = { transformers = "<4.20" }
        transformers = "4.30.0"
        [[override]]
        when = { transformers = "<4.20" }
        workers = 2
    """)
    assert (cell.id, cell.axes["transformers"], cell.settings.workers) == ("transformers4.6.1", "4.30.0", "2")


@pytest.mark.parametrize(
    ("condition", "matches"),
    [
        ('torch = "2.8"', True),
        ('torch = "2.8.1"', False),
        ('torch = ["1", ">=2.7"]', True),
        ('python = "3.1"', None),
        ('python = "3.10"', True),
        ('python = "<=3.10"', True),
        ('python = "<3.10.5"', False),
        ('python = ">3.9"', True),
        ('cuda = "cu128"', True),
        ('cuda = "cpu"', False),
        ('cuda = "<12"', False),
        ('os = "ubuntu22.04"', True),
        ("gpus = 1", True),
        ('transformers = "latest"', True),
        ('transformers = ">=5"', True),
        ('transformers = "<5"', False),
        ('deepspeed = "none"', True),
        ('deepspeed = ">0"', False),
        ('name = "t", torch = "2"', True),
        ('name = "t", torch = "1"', False),
        ('env = { MODE = "a" }', True),
    ],
)
def test_conditions_see_chosen_versions_and_defaults(condition, matches):
    text = f"""
        [[matrix]]
        name = "t"
        torch = "2.8.0"
        python = "3.10.12"
        transformers = "latest"
        env = {{ MODE = "a" }}
        [[override]]
        when = {{ {condition} }}
        allow-failure = true
    """
    if matches is None:
        with pytest.raises(MatrixError):
            expanded(text)
        return
    expansion = expanded(text, transformers="5.1.0")
    assert expansion.cells[0].settings.allow_failure is matches
    assert expansion.warnings == (() if matches else ("matrix.toml:8: when: it matches no cell",))


def test_the_index_is_not_asked_where_an_exact_axis_decides():
    [cell] = cells('[[matrix]]\ntransformers = "latest"\nexclude = [{ transformers = "<5", python = "3.9" }]')
    assert cell.error is None


def test_a_rule_that_cannot_be_decided_marks_the_cell():
    expansion = expanded('[[matrix]]\ntransformers = "latest"\nexclude = [{ transformers = "<5" }]')
    assert (expansion.cells[0].error.code, expansion.warnings) == ("no-index", ())


def test_two_cells_with_one_id_are_one_if_they_agree():
    text = '[[matrix]]\ncuda = ["cu118", 11.8]\n[[matrix]]\ncuda = "11.8"\n'
    assert [cell.id for cell in Selection().select_cells(expanded(text))] == ["cuda11.8"]
    with pytest.raises(MatrixError, match=r"matrix\.toml:3: .*also comes from matrix\.toml:1, with a different tests"):
        expanded(text + 'tests = "x"')


@pytest.mark.parametrize(
    ("text", "python", "gpus"),
    [
        ('torch = "1.7.1"', "3.9", "1"),
        ('torch = "latest"', "3.12", "1"),
        ('torch = "2.8"\ncuda = "cpu"', "3.12", "0"),
        ('paddlepaddle = "3"', "3.12", "0"),
        ('cuda = "12.4"', "3.12", "1"),
        ("", "3.12", "0"),
    ],
)
def test_default_axes_are_compatible_with_the_framework(text, python, gpus):
    assert (only_cell(text).python, only_cell(text).gpus) == (python, gpus)


values = st.text(max_size=200) | st.sampled_from(["a b", "a_b", "A", "a", "a.", ""])


@given(values, values)
def test_ids_are_safe_and_distinct_even_where_case_is_ignored(one, other):
    first, second = (make_cell_id("t", {"transformers": ">=4.30,<5", "env.X": value}) for value in (one, other))
    assert re.fullmatch(r"t-transformers-ge4\.30-lt5-X-[A-Za-z0-9_.-]*[A-Za-z0-9]", first)
    assert len(first) <= 128
    assert (first.lower() == second.lower()) == (one == other)


TABLES = """
    [[matrix]]
    name = "main"
    torch = ["2.8.0", "1.7.1"]
    python = ["3.9", "3.12"]
    [[matrix]]
    name = "extra"
    default = false
    python = "3.9"
"""


@pytest.mark.parametrize(
    ("selection", "count"),
    [
        (Selection(), 3),
        (Selection(everything=True), 4),
        (Selection(("extra",)), 1),
        (Selection(("*py3.9",)), 3),
        (Selection(("main", "main-torch2.8.0-py3.9")), 3),
    ],
)
def test_cells_are_selected_by_name_id_or_glob(selection, count):
    assert len(selection.select_cells(expanded(TABLES))) == count


def test_naming_a_dropped_cell_gives_the_reason():
    with pytest.raises(UsageError, match=r"was dropped: torch 1\.7\.1 has no wheel for Python 3\.12"):
        Selection(("main-torch1.7.1-py3.12",)).select_cells(expanded(TABLES))


@given(st.lists(st.sets(st.integers(0, 3), min_size=1), min_size=2, max_size=3), st.integers(0, 3))
def test_a_table_is_the_product_of_its_lists_without_excluded_cells(lists, unwanted):
    lists = [[*sorted(lists[0]), 9], *map(sorted, lists[1:])]
    env = ", ".join(f"V{n} = {values}" for n, values in enumerate(lists))
    made = cells(f"[[matrix]]\nenv = {{ {env} }}\nexclude = [{{ env = {{ V0 = {unwanted} }} }}]")
    expected = [values for values in itertools.product(*lists) if values[0] != unwanted]
    assert sorted(tuple(int(cell.env[f"V{n}"]) for n in range(len(lists))) for cell in made) == expected
