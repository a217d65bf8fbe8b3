"""Images through a real registry on loopback."""

import json
import subprocess

import pytest

from support.index import closed_port


def tables(registry, unique):
    return f'registry = "{registry}"\nsetup = ["echo {unique} > /made"]\n[[matrix]]\nname = "one"'


@pytest.mark.slow
def test_a_second_machine_pulls_and_builds_nothing(repo, registry, unique, engine, discard):
    repo.tables(tables(f"{registry.address}/team/cells", unique))
    repo.write("test_it.py", f"def test_ok(): assert open('/made').read().strip() == '{unique}'")
    first = repo.cli("run", **registry.login).stderr
    image = repo.results["one"]["image"]
    discard(image)
    assert "built 1 setup command" in first
    assert f"pushed {registry.address}/team/cells:{image.partition(':')[2]}-{engine.info.architecture}" in first
    assert engine.api.inspect_image(image)["RepoTags"] == [image]

    subprocess.run(["docker", "rmi", image], check=True, capture_output=True)
    second = repo.cli("run", **registry.login).stderr
    assert f"pulled {registry.address}/team/cells:setup-" in second
    assert "buil" not in second
    assert "push" not in second
    assert (repo.results["one"]["status"], repo.results["one"]["image"]) == ("passed", image)

    repo.tables(tables(f"{registry.address}/team/cells", unique).replace("echo", "echo -n"))
    refused = repo.cli("build", exits=3).stderr  # without the login
    assert "docker login" in refused


def test_an_unreachable_registry_does_not_change_the_verdict(repo):
    repo.tables(f'registry = "127.0.0.1:{closed_port()}"\n[[matrix]]\nname = "one"')
    assert "warning: one: could not reach the registry" in repo.cli("run").stderr
    assert repo.verdicts == {"one": ("passed", "passed")}
    assert "could not reach the registry" in repo.cli("build", exits=3).stderr


@pytest.mark.slow
def test_doctor_asks_about_the_images_that_the_cells_start_from(repo, base, registry):
    def check(table):
        repo.matrix(f"[[matrix]]\n{table}")
        answers = (repo.start("doctor", "--json", *flags).communicate()[0] for flags in (["--strict"], []))
        return [found for answer in answers for found in json.loads(answer)["checks"] if found["check"] == "registry"]

    assert [found["level"] for found in check(f'base = "{base}"')] == ["ok", "ok"]
    down = f"127.0.0.1:{closed_port()}/base"
    strict, lenient = check(f'base = "{down}"\nsubstitutes = true')
    assert (strict["level"], lenient["level"]) == ("fault", "warning")
    assert down in strict["message"]
    denied = check(f'base = "{registry.address}/base"\nsubstitutes = true')
    assert [found["level"] for found in denied] == ["fault", "fault"]
