import base64
import json

from support.cluster import admin, apply, children_of, objects, until


def test_a_secret_is_stored_only_in_its_own_object_and_is_deleted_with_the_job(repo):
    token, password = "hf_$(HOME)_a1b2c3d4e5", "index-password-f6g7"
    command = "echo $HF_TOKEN | tee $DLC_MATRIX_ARTIFACTS/seen; echo ready; until test -e /go; do sleep 0.1; done"
    repo.tables(f'[[matrix]]\nname = "one"\npass-env = "HF_T*"\ncommand = "{command}"')
    process = repo.launch(HF_TOKEN=token, https_proxy=f"http://me:{password}@proxy.invalid", no_proxy="*")
    until(lambda: "\nready\n" in repo.printed("one"), process)
    [job], [pod], [secret] = map(objects, ("jobs", "pods", "secrets"))
    assert base64.b64decode(secret["data"]["HF_TOKEN"]).decode() == token
    assert [owner["uid"] for owner in secret["metadata"]["ownerReferences"]] == [job["metadata"]["uid"]]
    visible = json.dumps([job, pod, secret["metadata"]]) + admin("logs", pod["metadata"]["name"], "--all-containers")
    visible += "".join(children_of(process).values())
    admin("exec", pod["metadata"]["name"], "--container=cell", "--", "touch", "/go")
    visible += "".join(process.communicate(timeout=120)) + repo.log("one")
    assert process.returncode == 0, visible
    assert "sidecar.py" in visible
    assert (token in visible, password in visible) == (False, False)
    assert (repo.root / "reports/cells/one/artifacts/seen").read_text() == f"{token}\n"


CHECKS = """
import os, pathlib, shutil

def test_the_pod():
    assert os.environ["LITERAL"] == "$(DLC_MATRIX_CELL) $$"
    assert shutil.disk_usage("/dev/shm").total == 300 * 2**20
    assert not os.path.exists("/var/run/secrets/kubernetes.io")

def test_the_cache(record_metric):
    folder = pathlib.Path(os.environ["HF_HOME"])
    record_metric("cached", float(folder.exists()))
    folder.mkdir(parents=True, exist_ok=True)
"""


def test_the_kubernetes_settings_reach_the_pod(repo, claim, tmp_path):
    (tmp_path / "empty").mkdir()
    apply("RuntimeClass", "plain", "node.k8s.io/v1", handler="runc")
    apply("PriorityClass", "tests", "scheduling.k8s.io/v1", value=1)
    repo.write("test_it.py", CHECKS)
    tables = f"""
        [[matrix]]
        name = "one"
        shm-size = "300m"
        env.LITERAL = "$(DLC_MATRIX_CELL) $$"
        [matrix.kubernetes]
        namespace = "cells"
        labels = {{ "kueue.x-k8s.io/queue-name" = "GPU_queue" }}
        annotations = {{ "example.com/why" = "a test" }}
        node-selector = {{ "kubernetes.io/hostname" = "node" }}
        tolerations = "team=ml:NoSchedule"
        runtime-class = "plain"
        priority-class = "tests"
        pull-secrets = "unused"
        cache = "{claim(tmp_path / "empty")}"
        requests = {{ cpu = "100m", memory = "100m" }}
        limits = {{ cpu = 1.5, ephemeral-storage = "1g" }}
    """
    admin("taint", "node", "node", "team=ml:NoSchedule")
    try:
        for cached in (0, 1):
            repo.run(tables)
            assert repo.results["one"]["metrics"][0]["value"] == cached
    finally:
        admin("taint", "node", "node", "team-")
    accepted = admin(
        "create", "--dry-run=server", "--validate=strict", "-f-", "-ojson", given=repo.cli("manifests").stdout
    )
    assert json.loads(accepted)["metadata"]["labels"]["kueue.x-k8s.io/queue-name"] == "GPU_queue"
