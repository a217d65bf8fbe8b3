"""What a SageMaker estimator is given for the test jobs."""

import os
import re

from kit.launch import SCRIPTS

_IMAGES_OF_2021 = {
    "pytorch": "huggingface-pytorch-training:1.7.1-transformers4.6.1-gpu-py36-cu110-ubuntu18.04",
    "tensorflow": "huggingface-tensorflow-training:2.4.1-transformers4.6.1-gpu-py37-cu110-ubuntu18.04",
}
# It keeps a sign, takes nan, and takes no part of a time such as 0:00:04.
_NUMBER = r"(-?(?:\d+\.?\d*(?:[eE][-+]?\d+)?|nan|inf))(?![\w:.])"


class SageMakerTestEnvironment:
    def __init__(self, framework):
        if framework not in _IMAGES_OF_2021:
            raise ValueError(f'framework is "pytorch" or "tensorflow", not {framework!r}')
        self.framework = framework
        self.role = os.environ.get("SAGEMAKER_ROLE")
        self.region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION") or "us-east-1"
        self.base_job_name = f"{framework}-transformers-test"
        self.test_path = str(SCRIPTS / "jobs" / framework)
        self.hyperparameters = {
            "task_name": "mnli",
            "per_device_train_batch_size": 16,
            "per_device_eval_batch_size": 16,
            "do_train": True,
            "do_eval": True,
            "do_predict": True,
            "overwrite_output_dir": True,
            "output_dir": "/opt/ml/model",
            "max_steps": 500,
            "save_steps": 5500,
        }
        self.distributed_hyperparameters = {**self.hyperparameters, "max_steps": 1000}
        names = ("train_runtime", "eval_accuracy", "eval_loss")
        self.metric_definitions = [{"Name": name, "Regex": rf"\b{name}\s*=\s*{_NUMBER}"} for name in names]

    @property
    def image_uri(self):
        image = os.environ.get("DLC_MATRIX_DLC") or _IMAGES_OF_2021[self.framework]
        return image if "/" in image else f"763104351884.dkr.ecr.{self.region}.amazonaws.com/{image}"


def metrics_in(log, definitions):
    """The last value of each."""
    found = ((one["Name"], re.search(one["Regex"], line)) for line in log.splitlines() for one in definitions)
    return {name: float(match.group(1)) for name, match in found if match}
