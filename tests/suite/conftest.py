import importlib.util
import os

import pytest

from kit.sagemaker import SageMakerTestEnvironment

# The models are so small that threads only wait for each other, and on a busy machine that takes ten times as long.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Or TensorFlow in this process would leave none of the card to the jobs that it launches.
os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")

# A file that imports a framework is for the cells that have it.
TESTS_OF = {
    "torch": ["best_model", "gpu_basics", "numerics", "overrides", "squad", "trackers", "trainer", "zero"],
    "tensorflow": ["keras"],
    "paddle": ["trackers_paddle"],
    "transformers": ["sagemaker"],
}
collect_ignore = [
    f"test_{name}.py" for module, names in TESTS_OF.items() if not importlib.util.find_spec(module) for name in names
]


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="run the tests that are marked slow too")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    if not config.getoption("--slow"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


@pytest.fixture(scope="class")
def sm_env(request):
    request.cls.env = SageMakerTestEnvironment(request.cls.framework)


@pytest.fixture
def record_metrics(record_metric):
    """Records those of the values that were measured."""

    def record(values, *names):
        for name in (*names, "train_runtime", "peak_gpu_memory"):
            if values.get(name) is not None:
                record_metric(name, values[name])

    return record
