"""`run --last-failed` with real pytest processes."""

import pytest

from support.engine import CONTAINER

TESTS = """
import uuid, pytest

def test_good(): pass

@pytest.mark.parametrize("n", [1, 2])
def test_some(n): assert n == 1

@pytest.mark.parametrize("name", [uuid.uuid4().hex])
def test_random_id(name): assert False
"""


@pytest.mark.integration
@pytest.mark.parametrize("runtime", ["host", CONTAINER])
@pytest.mark.slow
def test_only_the_failed_tests_run_unless_they_are_gone_or_were_never_collected(repo, runtime):
    def rerun(*arguments, exits):
        repo.run('[[matrix]]\nname = "one"', "--last-failed", *arguments, exits=exits)
        names = (test.rpartition("::")[2] for test in repo.junit(repo.cell("one")).outcomes)
        return [name.partition("[")[0] if "random" in name else name for name in names]

    repo.write("test_it.py", TESTS)
    assert rerun(exits=1) == ["test_good", "test_some[1]", "test_some[2]", "test_random_id"]
    assert rerun(exits=1) == ["test_some[2]", "test_random_id", "left-out[tests]"]
    repo.write("test_it.py", "def test_renamed(): assert False\ndef test_good(): pass")
    assert rerun(exits=1) == ["test_renamed", "test_good", "left-out[tests]"]
    repo.write("test_it.py", "import absent")
    rerun(exits=1)
    repo.write("test_it.py", "def test_a(): pass\ndef test_b(): pass")
    assert rerun(exits=0) == ["test_a", "test_b"]
