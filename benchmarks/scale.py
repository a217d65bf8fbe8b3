"""The harness's own cost, as the matrix, the suite and the log grow."""

from collections.abc import Iterator
from functools import partial

from benchmarks.engine import Bench
from benchmarks.measures import Cost, Folder, Row, call, faster, medians, program, within

_NOXFILE = """
    import nox

    @nox.session
    @nox.parametrize("a", range(10))
    @nox.parametrize("b", range(10))
    @nox.parametrize("c", range(10))
    def tests(session, a, b, c): ...
"""


def plan(bench: Bench) -> Iterator[Row]:
    folder = Folder(bench.scratch / "plan")
    # Its override takes each "4.N" to a release, which only the lock knows.
    series = [f"4.{minor}" for minor in range(47, 57)]
    table = f'python = "3.12"\ntransformers = {series}\nenv = {{ A = {list(range(10))}, B = {list(range(10))} }}'
    folder.write(
        "matrix.toml", f'[[matrix]]\n{table}\n[[override]]\nwhen = {{ transformers = "<4.50.2" }}\nretries = 1'
    )
    folder.harness("lock")
    factors = "-".join(f"{name}{{{','.join(map(str, range(10)))}}}" for name in "abc")
    folder.write("tox.ini", f"[tox]\nenv_list = {factors}\n[testenv]\ndescription = tests\ncommands = pytest")
    folder.write("noxfile.py", _NOXFILE)
    commands = [["dlc-matrix", "plan"], ["tox", "list"], ["nox", "--list"]]

    def listing(name: str, *words: str) -> None:
        assert call([program(name), *words], folder.path).count("\n") >= 1000

    ours, tox, nox = medians(*(partial(listing, *words) for words in commands), rounds=5)
    yield faster("`plan` of 1,000 locked cells", ours, "`tox list`", tox, 3)
    yield faster("`plan` of 1,000 locked cells", ours, "`nox --list`", nox)


def scale(bench: Bench) -> Iterator[Row]:
    folder = Folder(bench.scratch / "scale")

    def cost(table: str, tests: int = 0) -> Cost:
        folder.write("matrix.toml", f"[[matrix]]\n{table}")
        folder.write(
            "test_it.py", f"import pytest\n@pytest.mark.parametrize('n', range({tests}))\ndef test_it(n): pass"
        )
        out = bench.scratch / f"scale-{len(list(bench.scratch.glob('scale-*')))}"
        return folder.measure("run", "--runtime", "host", "--jobs", "2", "--out", out)

    few, many = (cost(f'command = "true"\nenv = {{ N = {list(range(count))} }}') for count in (20, 200))
    yield within("Own time for 200 cells", many.seconds, "for 20", few.seconds, 12)
    few, many = (cost("", count) for count in (2000, 20_000))
    yield within("Own time for 20,000 tests", many.seconds, "for 2,000", few.seconds, 12)
    few, many = (cost(f'command = "yes {"x" * 99} | head -c {size}M || true"') for size in (100, 1000))
    yield within("Own time for 1 GB of log", many.seconds, "for 100 MB", few.seconds, 12)
    yield within("Peak memory for 1 GB of log", many.megabytes, "for 100 MB", few.megabytes, 1.1, "MB")
