import tomllib

import pytest
import tomli_w
from hypothesis import given
from hypothesis import strategies as st

from dlc_matrix.errors import MatrixError
from dlc_matrix.matrix.document import find_line_numbers
from support.matrices import cells, expanded, only_cell


def mistakes(text):
    with pytest.raises(MatrixError) as raised:
        expanded(text)
    return list(raised.value.mistakes)


@pytest.mark.parametrize(
    ("line", "value"),
    [
        ("python = 3.10", "3.10"),
        ('python = "py310"', "3.10"),
        ('python = "py36"', "3.6"),
        ('python = "3.10.12"', "3.10.12"),
        ("cuda = 11.8", "11.8"),
        ('cuda = "cu118"', "11.8"),
        ('cuda = "cu92"', "9.2"),
        ('cuda = "11.8.0"', "11.8.0"),
        ('cuda = "CPU"', "cpu"),
        ('os = "Ubuntu 22.04"', "ubuntu22.04"),
        ("transformers = 4.40", "4.40"),
        ("transformers = 5", "5"),
        ('transformers = "4.36.*"', "4.36"),
        ('transformers = "==4.36.2"', "4.36.2"),
        ('transformers = "v4.36.2"', "4.36.2"),
        ('transformers = "==4.0"', "==4.0"),
        ('transformers = ">= 4.30, <5"', ">=4.30,<5"),
        ('transformers = "Latest"', "latest"),
        ('gpus = "all"', "all"),
    ],
)
def test_versions_are_read_as_people_type_them(line, value):
    assert only_cell(line).axes == {line.split()[0]: value}


@pytest.mark.parametrize(
    ("line", "setting", "value"),
    [
        ('timeout = "1h30m"', "timeout", 5400),
        ('timeout = "20 min"', "timeout", 1200),
        ('memory = "1.5GB"', "memory", 1610612736),
        ("as-of = 2024-01-15", "as_of", "2024-01-15"),
        ('tests = "tests/a b"', "tests", ("tests/a b",)),
        ("""pytest-args = "-k 'a or b' -x" """, "pytest_args", ("-k", "a or b", "-x")),
        ('platform = "arm64"', "platform", "aarch64"),
    ],
)
def test_settings_are_normalised(line, setting, value):
    assert getattr(only_cell(line).settings, setting) == value


def test_all_errors_are_reported_at_once_with_line_key_and_suggestion():
    found = mistakes("""
        [defaults]
        without-gpu = "cpus"
        [[matrix]]
        troch = "2.8.0"
        transformers = [
            "4.57.6",  # fine
            "lastest",
        ]
        packages = { numpy = "one" , scipy = true }
        [[override]]
        when = { transformer = "<5" }
    """)
    assert found == [
        'matrix.toml:2: without-gpu: "cpus" is not a choice; did you mean "cpu"?',
        'matrix.toml:4: troch: unknown key; did you mean "torch"?',
        'matrix.toml:7: transformers: "lastest" is not a version; did you mean "latest"?',
        'matrix.toml:9: packages.numpy: "one" is not a version; did you mean "none"?',
        "matrix.toml:9: packages.scipy: expected a version, found true",
        'matrix.toml:11: when.transformer: not an axis of this matrix; did you mean "transformers"?',
    ]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "there is no table"),
        ('torch = "2.8.0"\n[[matrix]]', "put it under [defaults] or [[matrix]]"),
        ("[defualts]\n[[matrix]]", 'did you mean "defaults"?'),
        ("[[matrix]]\ntorch = 2.8.0", "matrix.toml:2: not valid TOML"),
        ("[[matrix]]\ntorch = 2.8.0", "need quotes"),
        ("[[matrix]]\ntorch = \u201c2.8\u201d", "straight quotes"),
        ("[[matrix]]\npython = 3.1", 'did you mean "3.10"?'),
        ("[[matrix]]\ntorch = []", "an empty list leaves no cells"),
        ('[[matrix]]\naccelerate = "1"', "a package goes in packages"),
        ("[[matrix]]\ntimeout = 30", 'a duration such as "90s"'),
        ('[[matrix]]\nsubstitutes = "false"', "true or false"),
        ('[[matrix]]\nworkdir = "../x"', "a path inside"),
        ('[[matrix]]\napt = ["git; reboot"]', "one system package"),
        ('[[matrix]]\nname = "a/b"', "a name of up to 40"),
        ('[[matrix]]\nmounts = ["data"]', "host-path:/cell-path"),
        ('[[matrix]]\nindexes = { pytroch = "https://example.invalid" }', 'did you mean "pytorch"?'),
        ('[[matrix]]\npackages = { "a[b]" = "1" }', "not a package's name"),
        ('[[matrix]]\ntorch = "2.8"\nPyTorch = "2.7"', "sets it a second time"),
        ('[[matrix]]\ntorch = { range = "<3", pick = "all" }', "not a range with a lower bound"),
        ('[[matrix]]\ntorch = { range = ">=2" }', "use both range and pick"),
        ('[[matrix]]\ntorch = { range = ">=2", pick = "minor" }', 'did you mean "minors"?'),
        ('[[matrix]]\npackages = { a = { extra = "b" } }', 'did you mean "extras"?'),
        ('[[matrix]]\npackages = { a = { index = "mine" } }', 'there is no index "mine"'),
        ('[[matrix]]\npackages = { a = "git+https://me:token@example.invalid/a" }', "credential helper"),
        ('[[matrix]]\ncopy = "../x"', "a path inside"),
        ('[[matrix]]\ntorch = "2.8.0+cu126"', 'write torch = "2.8.0"'),
        ('[[matrix]]\ntorch = "2.8"\ntensorflow = "2.19"', "one framework"),
        ("[[matrix]]\nexclude = [{}]", "would match every cell"),
        ('[[matrix]]\ntorch = "2.8"\none-of = [{ torch = "2.7" }]', "the table sets it too"),
        ("[[matrix]]\n[[override]]\nworkers = 1", "when: missing"),
        ('[[matrix]]\n[[override]]\nwhen = { gpus = 0 }\ntorch = ["1", "2"]', "an override can set only one value"),
        ("[defaults]\nexclude = []\n[[matrix]]", "belongs in a [[matrix]] table"),
        ('[[matrix]]\nmetrics = [{ name = "a" }]', "regex is missing"),
        ('[[matrix]]\nmetrics = [{ name = "a", regex = "a=.*" }]', "no group"),
        ('[[matrix]]\nmetrics = [{ name = "a", regex = "a=(" }]', "not valid"),
        ('[[matrix]]\ngates = [{ metric = "a" }]', "can never fail"),
        ('[[matrix]]\ngates = [{ metric = "a", maxi = 1 }]', 'did you mean "max"'),
        ('[[matrix]]\ngates = [{ metric = "a", max = nan }]', "a number for max"),
        ('[[matrix]]\ngates = [{ metric = "a", min = 2, max = 1 }]', "can never pass"),
        ('[[matrix]]\ngates = [{ metric = "a", value = 2 }]', "must be used together"),
        ('[[matrix]]\ngates = [{ metric = "a", drift = "-1%" }]', "a drift of at least 0"),
        ('[[matrix]]\ngates = [{ metric = "a", max = 1, baseline = "b" }]', "needs a limit"),
        ("[[matrix]]\nruns-on = []", "at least one label"),
        ('[[matrix]]\nruns-on = "self-hosted, gpu"', "or a list"),
        ('[[matrix]]\nregistry = "team/cells"', "with its host"),
        ('[[matrix]]\nregistry = "ghcr.io/team/cells:1"', "without a tag"),
        ('[[matrix]]\nkubernetes = { name-space = "a" }', 'did you mean "namespace"'),
    ],
)
def test_an_error_names_its_cause(text, words):
    [found] = mistakes(text)
    assert words in found


def test_a_huge_product_is_refused_before_it_is_made():
    lists = ", ".join(f"V{n} = {list(range(10))}" for n in range(12))
    assert "over the limit" in mistakes(f"[[matrix]]\nenv = {{ {lists} }}")[0]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_encoding_and_line_endings_make_no_difference(encoding, newline):
    text = '[[matrix]]\npython = [3.10, 3.11]\nenv = { WHO = "é" }\n'
    assert cells(text.replace("\n", newline).encode(encoding)) == cells(text)


@pytest.mark.parametrize(
    "typed",
    [
        '[[matrix]]\npytorch = "2.8"\npython = ["3.10"]\npytest-args = ["-x"]\nwithout-gpu = "cpu"',
        '[[Matrix]]\nTorch = 2.8\nPython_Version = 3.10\npytest_args = "-x"\nWITHOUT_GPU = "CPU"',
        '[matrix]\ntorch = "v2.8.x"\npy = "py310"\npytest-args = "-x"\nwithout-gpu = "cpu"',
    ],
)
def test_the_way_a_key_or_value_is_spelled_makes_no_difference(typed):
    usual = only_cell('torch = "2.8"\npython = "3.10"\npytest-args = ["-x"]\nwithout-gpu = "cpu"')
    assert [(cell.id, cell.axes, cell.settings) for cell in cells(typed)] == [(usual.id, usual.axes, usual.settings)]


def test_a_huge_file_is_refused():
    assert "over the limit of 1 MiB" in mistakes("[[matrix]]\n" + "#" * 2**20)[0]


def test_lines_are_found_past_strings_and_comments_that_look_like_toml():
    text = '''a = """\n[[m]]\nb = 1""""\n# [[m]]\n[[m]]\nd = 1979-05-27 07:32:00\n[m.t]\n"x.y".z = [\n'#',\n{ k = 1 }]\n[[m]]\nb = 2'''  # noqa: E501
    tomllib.loads(text)
    lines = find_line_numbers(text)
    assert lines["m", 0] == 5
    assert lines["m", 0, "t", "x.y", "z", 1, "k"] == 10
    assert lines["m", 1, "b"] == 12


leaves = st.one_of(st.text(max_size=8), st.integers(), st.booleans(), st.dates(), st.datetimes())
keys = st.sampled_from(["matrix", "defaults", "override", "when", "exclude", "one-of", "torch", "python", "env"])
keys |= st.sampled_from(["packages", "name", "tests", "indexes", "timeout", "cuda", "gpus"])
keys |= st.sampled_from(["gates", "metric", "drift", "baseline", "metrics", "runs-on", "kubernetes"]) | st.text(
    max_size=4
)
trees = st.recursive(leaves, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=3))


def paths_in(value, path=()):
    children = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for key, child in children:
        yield (*path, key)
        yield from paths_in(child, (*path, key))


@given(st.dictionaries(keys, trees, max_size=3), st.booleans())
def test_every_key_and_item_has_a_line(document, multiline):
    assert set(find_line_numbers(tomli_w.dumps(document, multiline_strings=multiline))) == set(paths_in(document))


@given(st.dictionaries(keys, trees, max_size=3), st.sampled_from(["matrix", "defaults", "override"]))
def test_any_toml_gives_cells_or_errors_with_locations(table, section):
    text = tomli_w.dumps({"matrix": [{}], section: table if section == "defaults" else [table]})
    try:
        outcome = [cell.id for cell in cells(text.encode())]
    except MatrixError as error:
        outcome = [mistake for mistake in error.mistakes if mistake.startswith("matrix.toml:")]
    assert outcome
