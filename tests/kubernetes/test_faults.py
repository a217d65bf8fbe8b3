import json
import os
import signal

import pytest

from support.cluster import NAMESPACE, admin, apply, children_of, objects, on_node, until

# It waits unless the test has created /go in its pod.
WAITING = """
import os, time

def test_first():
    print("began at", int(time.time()))
    assert not os.environ.get("FAIL")

def test_waiting():
    print("I wait", flush=True)
    while not os.path.exists("/go"):
        time.sleep(0.1)
"""
ONE = '[[matrix]]\nname = "one"\npytest-args = "-s"\n'


def waiting_pod(repo, process, times):
    until(lambda: repo.printed("one").count("I wait\n") == times, process, seconds=240)
    [pod] = [pod for pod in objects("pods") if "deletionTimestamp" not in pod["metadata"]]
    return pod["metadata"]["name"]


def finish(process, exits):
    printed = process.communicate(timeout=120)
    assert process.returncode == exits, printed


def evict(pod):
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}}
    path = f"/api/v1/namespaces/{NAMESPACE}/pods/{pod}/eviction"
    admin("create", "--raw", path, "--filename=-", given=json.dumps(eviction))


def suspend(pod):
    """This is how Kueue preempts a Job."""
    admin("patch", "job", pod.rpartition("-")[0], "--patch", '{"spec": {"suspend": true}}')


def delete(pod):
    admin("delete", "pod", pod, "--wait=false")


@pytest.fixture
def waiting(repo):
    repo.write("test_it.py", WAITING)
    repo.tables(ONE)
    return repo


def test_a_pod_that_is_deleted_mid_run_is_retried(waiting):
    waiting.tables(ONE + """metrics = { name = "at", regex = 'at (\\d+)' }""")
    process = waiting.launch()
    delete(waiting_pod(waiting, process, 1))
    admin("exec", waiting_pod(waiting, process, 2), "--container=cell", "--", "touch", "/go")
    finish(process, 0)
    assert waiting.results["one"]["tests"] == {"passed": 2, "failed": 0, "errors": 0, "skipped": 0}
    second_pod = waiting.log("one").partition("starting again, in pod 2 of at most 3")[2]
    [metric] = waiting.results["one"]["metrics"]
    assert f"began at {metric['value']:.0f}" in second_pod


def test_a_cell_that_loses_three_pods_is_not_run(waiting):
    process = waiting.launch()
    for times, fault in enumerate([evict, suspend, lambda pod: admin("delete", "pod", pod, "--force")], 1):
        fault(waiting_pod(waiting, process, times))
    finish(process, 3)
    assert waiting.verdicts == {"one": ("not-run", "pod-lost")}
    assert waiting.junit("one").red


def test_a_second_pod_never_hides_a_failure(waiting):
    waiting.tables(ONE + "env.FAIL = 1")
    process = waiting.launch()
    delete(waiting_pod(waiting, process, 1))
    finish(process, 1)
    assert waiting.verdicts == {"one": ("failed", "tests-failed")}


def test_a_job_that_somebody_deletes_stays_deleted(waiting):
    process = waiting.launch()
    admin("delete", "job", waiting_pod(waiting, process, 1).rpartition("-")[0])
    finish(process, 3)
    assert waiting.verdicts == {"one": ("not-run", "pod-lost")}


def test_a_node_that_stops_answering_is_given_up(waiting):
    process = waiting.launch()
    waiting_pod(waiting, process, 1)
    on_node("kill -STOP $(cat /var/lib/cluster/kubelet.pid)")
    try:
        until(lambda: "its node has not answered" in waiting.printed("one"), process, seconds=180)
    finally:
        on_node("kill -CONT $(cat /var/lib/cluster/kubelet.pid)")
    admin("exec", waiting_pod(waiting, process, 2), "--container=cell", "--", "touch", "/go")
    finish(process, 0)


def test_results_are_collected_after_an_oom_kill(repo):
    repo.write(
        "test_it.py",
        """
        import os, pathlib
        def test_first(): pathlib.Path(os.environ["DLC_MATRIX_ARTIFACTS"], "left.txt").write_text("kept")
        def test_greedy(): b"x" * 2**30
        """,
    )
    repo.run(ONE + 'memory = "200m"', exits=1)
    assert repo.verdicts == {"one": ("crashed", "out-of-memory")}
    assert repo.results["one"]["tests"] == {"passed": 1, "failed": 0, "errors": 1, "skipped": 0}
    assert (repo.root / "reports/cells/one/artifacts/left.txt").read_text() == "kept"


def test_a_broken_connection_loses_and_repeats_nothing(repo):
    repo.write(
        "test_it.py",
        """
        import os, pathlib, time
        def test_talkative():
            for number in range(150_000):
                print("line", number, "x" * 90)
                time.sleep(0.1 * (number % 1000 == 0))
            pathlib.Path(os.environ["DLC_MATRIX_ARTIFACTS"], "big").write_bytes(bytes(range(256)) * 2**18)
        """,
    )
    repo.tables(ONE)
    process = repo.launch()
    until(lambda: "line 2000 " in repo.printed("one"), process)
    [link] = [pid for pid, line in children_of(process).items() if "sidecar.py" in line]
    os.kill(link, signal.SIGKILL)
    finish(process, 0)
    # More than the 10 MiB at which a kubelet rotates a container's log.
    numbers = [int(line.split()[-2]) for line in repo.log("one").splitlines() if line.endswith("x" * 90)]
    assert numbers == list(range(150_000))
    assert (repo.root / "reports/cells/one/artifacts/big").read_bytes() == bytes(range(256)) * 2**18


def test_a_pod_that_cannot_start_says_why(repo):
    tables = """
        [[matrix]]
        name = "class"
        kubernetes.runtime-class = "absent"
        [[matrix]]
        name = "claim"
        kubernetes = { cache = "absent", queue-timeout = "5s" }
        [[matrix]]
        name = "denied"
        kubernetes.namespace = "default"
    """
    repo.run(tables, exits=3)
    reasons = {cell: result["reason"] for cell, result in repo.results.items()}
    assert [reason["code"] for reason in reasons.values()] == ["cluster-refused", "unschedulable", "cluster-refused"]
    assert 'RuntimeClass "absent" not found' in reasons["class"]["message"]
    assert 'persistentvolumeclaim "absent" not found' in reasons["claim"]["message"]
    assert "rbac.yaml" in reasons["denied"]["message"]


def test_jobs_wait_while_the_quota_is_full(repo):
    apply("ResourceQuota", "full", spec={"hard": {"pods": "0"}})
    try:
        repo.tables(ONE)
        process = repo.launch()
        until(lambda: "exceeded quota" in repo.printed("one"), process)
    finally:
        admin("delete", "resourcequota", "full")
    finish(process, 0)


def test_cancelling_deletes_forty_queued_jobs_in_time(repo):
    repo.tables(f'[[matrix]]\ngpus = 3\npass-env = "MINE"\nenv.N = {list(range(40))}')
    process = repo.launch(MINE="some value")
    until(lambda: len(objects("secrets")) == 40, process)
    process.send_signal(signal.SIGINT)
    process.communicate(timeout=7.5)
    assert (process.returncode, set(repo.verdicts.values())) == (130, {("not-run", "cancelled")})
    assert not objects("jobs")
