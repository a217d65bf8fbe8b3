"""Long runs under random kills. They are seeded, but timing decides what each kill hits."""

import contextlib
import fcntl
import itertools
import json
import os
import random
import sys
import time
from collections import Counter
from pathlib import Path

from docker.errors import APIError

from support.gpus import fake_driver
from support.junit import Report
from support.project import Project

# Each cell repeatedly records its GPUs and the time, so that a killed cell also has a final record.
USE = """
import os, time
name = "%s.%d" % (os.environ["DLC_MATRIX_CELL"], time.time_ns())
with open(os.path.join(os.environ["RECORDS"], name), "w", buffering=1) as file:
    for _ in range(10):
        file.write("%s %d\\n" % (os.environ["CUDA_VISIBLE_DEVICES"], time.monotonic_ns()))
        time.sleep(0.02)
"""


def test_three_runs_share_four_gpus_while_one_is_killed(project, gpus, tmp_path, monkeypatch):
    chance, uuids = random.Random(6), gpus(4)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    (records := tmp_path / "records").mkdir()
    project.write("use.py", USE)
    table = '[[matrix]]\nname = "run{}-{}"\ngpus = {}\nenv = {{ N = {} }}\n'
    tables = [table.format(n % 3, n, chance.choice([1, 1, 1, 2, 2, 3, 4]), n) for n in range(200)]
    project.matrix("[defaults]\ncommand = 'python -S use.py'\n" + "".join(tables))
    env = {"RECORDS": str(records), "LD_LIBRARY_PATH": fake_driver(tmp_path)}

    def start(number):
        return project.start(
            "run", f"run{number}-*", "--runtime", "host", "--resume", "--out", tmp_path / str(number), **env
        )

    runs, kills = [start(number) for number in range(3)], 0
    while kills < 5:
        time.sleep(chance.uniform(4, 10))
        victim, before = chance.randrange(3), set(records.iterdir())
        while set(records.glob(f"run{victim}-*")) <= before and runs[victim].poll() is None:
            time.sleep(0.01)  # until one of its cells is using its GPUs
        assert runs[victim].poll() is None
        runs[victim].kill()
        runs[victim].communicate()
        runs[victim], kills = start(victim), kills + 1
    for run in runs:
        assert (run.communicate(timeout=900)[0], run.returncode)[1] == 0

    uses = [[line.split() for line in path.read_text().splitlines()] for path in records.iterdir()]
    spans = [(card, int(use[0][1]), int(use[-1][1])) for use in filter(None, uses) for card in use[0][0].split(",")]
    overlaps = [(a, b) for a, b in itertools.pairwise(sorted(spans)) if a[0] == b[0] and b[1] <= a[2]]
    side_by_side = sum(b[1] < a[2] and a[1] != b[1] for a, b in itertools.pairwise(sorted(spans, key=lambda s: s[1])))
    cells = [cell for n in range(3) for cell in json.loads((tmp_path / f"{n}/results.json").read_text())["cells"]]
    print(f"\n{len(uses)} uses, {side_by_side} side by side, {kills} kills, {sum(c['reused'] for c in cells)} reused")
    assert (overlaps, Counter(cell["status"] for cell in cells)) == ([], {"passed": 200})
    assert side_by_side
    assert len(uses) >= 200 + kills
    assert {card for card, *_ in spans} == set(uuids)
    for path in (tmp_path / "leases").iterdir():
        with path.open() as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


BY_MODE = """
import os, time

def test_first():
    time.sleep(0.3)

def test_last():
    if os.environ["MODE"] == "crashed":
        os.abort()
    open(os.environ["DLC_MATRIX_ARTIFACTS"] + "/reached", "w").close()
    assert os.environ["MODE"] == "passed"
"""


def test_a_hundred_cells_under_random_kills(engine, base, tmp_path):
    chance, repo, name = random.Random(6), Project(tmp_path / "project"), f"soak{os.getpid()}"
    modes = {f"{name}-{n}": chance.choice(["passed", "passed", "failed", "crashed"]) for n in range(100)}
    repo.write("test_it.py", BY_MODE)
    tables = (f'[[matrix]]\nname = "{cell}"\nenv = {{ MODE = "{mode}" }}\n' for cell, mode in modes.items())
    repo.matrix(f'[defaults]\nbase = "{base}"\n' + "".join(tables))

    def own(**options):
        found = engine.api.containers(filters={"label": "dlc-matrix.cell"}, **options)
        return [one for one in found if one["Labels"]["dlc-matrix.cell"] in modes]

    run, killed = repo.start("run", "--jobs", "3"), set()
    while run.poll() is None:
        time.sleep(chance.uniform(0.5, 4))
        for victim in own()[:1]:
            with contextlib.suppress(APIError):
                engine.api.kill(victim["Id"])
                killed.add(victim["Labels"]["dlc-matrix.cell"])
    run.communicate()

    results = repo.results
    print(f"\n{len(killed)} killed; {dict(Counter(result['status'] for result in results.values()))}")
    assert (run.returncode, len(results), own(all=True)) == (1, 100, [])
    assert len(killed) > 10
    for cell, mode in modes.items():
        status = results[cell]["status"]
        assert status == mode or (status == "crashed" and cell in killed), results[cell]
        assert repo.junit(cell).red is (status != "passed")
        assert status != "passed" or (repo.root / "reports/cells" / cell / "artifacts/reached").exists()
    assert len(Report((repo.root / "reports/junit.xml").read_bytes()).root) == 100
