"""The scheduler and the node's count of GPUs are real. The driver is a stand-in."""

import time

from support.cluster import objects

BUSY = """
import os, time

def test_busy(record_metric):
    record_metric("from", time.time())
    time.sleep(6)
    record_metric("until", time.time())
    assert os.environ["DLC_MATRIX_GPUS"] == "1"
"""


def test_six_cells_queue_on_two_gpus(repo, cards):
    repo.write("test_it.py", BUSY)
    # The last two wait for longer than this, but behind cells of their own run.
    repo.tables(f'[[matrix]]\ngpus = 1\nkubernetes.queue-timeout = "15s"\n{cards(1)}\nenv.N = [1, 2, 3, 4, 5, 6]')
    process, most_jobs = repo.launch(), 0
    while process.poll() is None:
        most_jobs = max(most_jobs, len(objects("jobs")))
        time.sleep(0.5)
    assert process.returncode == 0, process.communicate()
    assert (most_jobs, [*repo.verdicts.values()]) == (6, [("passed", "passed")] * 6)
    spans = [[metric["value"] for metric in result["metrics"]] for result in repo.results.values()]
    assert max(sum(start <= moment < end for start, end in spans) for moment, _ in spans) == 2
    assert sum("Insufficient nvidia.com/gpu" in repo.log(cell) for cell in repo.results) >= 4
    assert all("H100" in result["gpus"][0] for result in repo.results.values())


def test_a_gpu_that_is_only_advertised_never_gives_a_pass(repo, cards):
    tables = f"""
        gpus = 1
        without-gpu = "cpu"
        [[matrix]]
        name = "absent"
        [[matrix]]
        name = "no-driver"
        {cards(1, driver=False)}
        [[matrix]]
        name = "mislabelled"
        gpu-model = "H100"
        {cards(1, names=["Tesla T4"])}
    """
    repo.run(tables, exits=3)
    assert [*repo.verdicts.values()] == [("not-run", code) for code in ("gpu-unusable", "gpu-unusable", "no-gpu")]
    for result, cause in zip(repo.results.values(), ("shows none", "libcuda.so.1", "Tesla T4"), strict=True):
        assert cause in result["reason"]["message"]


def test_the_nodes_decide_the_gpu_count_for_all_and_the_gpu_model(repo, cards):
    repo.write(
        "test_cards.py",
        """
        import os, pytest

        @pytest.mark.gpus(1)
        def test_one(): assert os.environ["CUDA_VISIBLE_DEVICES"] in ("0", "1")

        @pytest.mark.gpus(2)
        def test_two(): assert "CUDA_VISIBLE_DEVICES" not in os.environ
        """,
    )
    tables = f"""
        [[matrix]]
        name = "both"
        gpus = "all"
        gpu-model = "H100"
        workers = "per-gpu"
        {cards(2)}
        [[matrix]]
        name = "cpu"
        gpu-model = "T4"
        without-gpu = "cpu"
        [[matrix]]
        name = "many"
        gpus = 3
        kubernetes.queue-timeout = "3s"
    """
    repo.run(tables, exits=3)
    both, cpu, many = repo.results.values()
    assert (both["status"], both["tests"]["passed"], len(both["gpus"])) == ("passed", 3, 2)
    assert (cpu["status"], cpu["tests"]["skipped"], cpu["deviations"][0]["kind"]) == ("partial", 2, "gpus")
    assert (many["status"], many["reason"]["code"]) == ("not-run", "unschedulable")
    assert "Insufficient nvidia.com/gpu" in many["reason"]["message"]
