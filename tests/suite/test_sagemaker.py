"""Training jobs under SageMaker's container contract."""

import importlib.util
import json
import math
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import transformers

from kit import classification, compat, text, training_job
from kit.hardware import GPUS, with_ranks
from kit.sagemaker import SageMakerTestEnvironment, metrics_in

FACTS = [{"Name": name, "Regex": rf"^{name} = (\d+)$"} for name in ("steps", "replicas", "on_gpu", "peak_gpu_memory")]
QUICK = 0.16  # of the steps
TINY = {"from_scratch": True, "learning_rate": 3e-3}


@pytest.fixture
def base(tmp_path):
    with training_job.base_folder(tmp_path) as folder:
        yield folder


@pytest.fixture
def channels(tmp_path):
    for name, rows in {"train": text.inferences(640, seed=1), "test": text.inferences(128, seed=2)}.items():
        (tmp_path / name).mkdir()
        text.write_rows(tmp_path / name / "rows.jsonl", rows)
    return {"train": tmp_path / "train", "test": tmp_path / "test", "model": text.write_bert(tmp_path / "model")}


@pytest.mark.usefixtures("sm_env")
class Jobs:
    @pytest.fixture
    def train(self, base, channels, record_metrics):
        """Runs a job, and holds its log, its predictions and its model against each other."""

        def run(hyperparameters, share, ranks=1, **more):
            asked = {**hyperparameters, "max_steps": round(hyperparameters["max_steps"] * share), **more}
            script, distribution = Path(self.env.test_path, "classify.py"), self.distribution if ranks > 1 else None
            job = training_job.fit(base, script, asked, channels, distribution=distribution, ranks=ranks)
            assert job.code == 0, (job.output / "failure").read_text(encoding="utf-8")
            assert (job.output / "success").exists()
            metrics = metrics_in(job.log, self.env.metric_definitions + FACTS)
            record_metrics(metrics, "eval_loss", "eval_accuracy")
            assert (metrics["steps"], metrics["replicas"], metrics["on_gpu"]) == (asked["max_steps"], ranks, GPUS > 0)
            assert metrics["train_runtime"] > 0

            rows = text.read_rows(channels["test"] / "rows.jsonl")
            predictions = text.read_rows(job.output / "data/predictions.jsonl")
            assert len(predictions) == len(rows)
            right = [predicted["label"] == row["label"] for predicted, row in zip(predictions, rows)]
            chances = [p["probabilities"][text.LABELS.index(row["label"])] for p, row in zip(predictions, rows)]
            assert metrics["eval_accuracy"] == pytest.approx(np.mean(right), abs=2e-3)
            assert metrics["eval_loss"] == pytest.approx(-np.mean(np.log(chances)), abs=0.01)

            tokenizer = transformers.AutoTokenizer.from_pretrained(str(job.model))
            inputs, _ = classification.encoded(tokenizer, rows[:32], 128, padding=True)
            reloaded = classification.probabilities(self.logits(str(job.model), inputs))
            assert np.allclose(reloaded, [predicted["probabilities"] for predicted in predictions[:32]], atol=0.01)
            return metrics

        return run

    @pytest.mark.parametrize("share", [QUICK, pytest.param(1, marks=pytest.mark.slow)], ids=["quick", "full"])
    def test_single(self, train, share):
        metrics = train(self.env.hyperparameters, share, **TINY)
        assert metrics["eval_accuracy"] > 0.8
        assert metrics["eval_loss"] < 0.6

    @with_ranks(2)
    @pytest.mark.slow
    def test_distributed(self, train):
        self.skip_unless_distributable()
        metrics = train(self.env.distributed_hyperparameters, QUICK, ranks=2, **TINY)
        assert metrics["eval_accuracy"] > 0.8
        assert metrics["eval_loss"] < 0.6

    @pytest.mark.slow
    @pytest.mark.requires("safetensors")
    def test_real_mnli(self, train, channels):
        for channel, name in (("train", "mnli_train.jsonl"), ("test", "mnli_eval.jsonl")):
            shutil.copy(str(text.given(name)), str(channels[channel] / "rows.jsonl"))
        model = text.pretrained("google/bert_uncased_L-2_H-128_A-2")
        # The commonest label alone scores 0.37.
        assert train(self.env.hyperparameters, 1, model_name_or_path=model, learning_rate=2e-4)["eval_accuracy"] > 0.45

    def skip_unless_distributable(self):
        pass


if importlib.util.find_spec("torch"):

    class TestPyTorch(Jobs):
        framework, distribution = "pytorch", "torch_distributed"

        def logits(self, folder, inputs):
            import torch

            model = transformers.AutoModelForSequenceClassification.from_pretrained(folder).eval()
            return model(**{key: torch.tensor(column) for key, column in inputs.items()}).logits.detach().numpy()

        def skip_unless_distributable(self):
            if not GPUS and not compat.has(compat.TRAINER_ON_SEVERAL_CPUS):
                pytest.skip(f"needs 2 GPUs, or {compat.TRAINER_ON_SEVERAL_CPUS} for two ranks on a CPU")


if importlib.util.find_spec("tensorflow"):

    class TestTensorFlow(Jobs):
        framework, distribution = "tensorflow", "multi_worker_mirrored_strategy"

        def logits(self, folder, inputs):
            model = transformers.TFAutoModelForSequenceClassification.from_pretrained(folder)
            return model({key: np.array(column, "int32") for key, column in inputs.items()}).logits.numpy()


ECHO = """
import json, os, sys
print(json.dumps([sys.argv[1:], os.getcwd(), {k: v for k, v in os.environ.items() if k.startswith("SM_")}]))
sys.exit(int(os.environ["SM_HP_X"]))
"""


def test_hyperparameters_become_arguments_and_a_failure_writes_its_file(base, tmp_path):
    (tmp_path / "echo.py").write_text(ECHO)
    values = {"x": 7, "off": False, "none": None, "rate": 0.00005, "list": [1, 2], "table": {"b": 1, "a": "y z"}}
    job = training_job.fit(base, tmp_path / "echo.py", values, {"extra": text.write_bert(tmp_path / "extra")})
    arguments, folder, variables = json.loads(job.log.splitlines()[-1])
    assert arguments == [
        *("--list", "[1, 2]", "--none", "", "--off", "False", "--rate", "5e-05", "--table", "a=y z,b=1", "-x", "7")
    ]
    assert [variables[f"SM_HP_{key}"] for key in ("OFF", "NONE", "LIST")] == ["false", "", "[1,2]"]
    assert (folder, variables["SM_MODEL_DIR"]) == (str(base / "code"), str(base / "model"))
    assert Path(variables["SM_CHANNEL_EXTRA"], "vocab.txt").exists()
    assert job.code == 1
    assert (job.output / "failure").read_text().startswith("ExitCode 7\n")
    assert not (job.output / "success").exists()


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("  eval_loss               =     0.6932", {"eval_loss": 0.6932}),
        ("[eval_loss = -1.5e-05]", {"eval_loss": -1.5e-5}),
        ("eval_accuracy = 0.75]", {"eval_accuracy": 0.75}),
        ("eval_loss = nan", {"eval_loss": math.nan}),
        ("train_runtime = 0:00:00.04", {}),
        ("best_eval_loss = 1, eval_loss_scale = 2", {}),
    ],
)
def test_a_metric_is_read_whole_or_not_at_all(line, expected):
    found = metrics_in(line, SageMakerTestEnvironment("tensorflow").metric_definitions)
    assert found == pytest.approx(expected, nan_ok=True)


def test_the_image_is_the_cells_own_dlc():
    own = os.environ.get("DLC_MATRIX_DLC", "huggingface-pytorch-training:1.7.1-transformers4.6.1")
    assert own in SageMakerTestEnvironment("pytorch").image_uri
