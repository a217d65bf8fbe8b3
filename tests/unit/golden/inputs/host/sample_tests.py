import os

import pytest


def test_trains(record_metric):
    print("loss=0.5")  # noqa: T201
    record_metric("accuracy", 0.75)


def test_fits_in_memory():
    if os.environ.get("BREAK"):
        raise RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB")


@pytest.mark.skip(reason="needs the data set")
def test_evaluates():
    raise NotImplementedError


@pytest.mark.xfail(reason="known to be wrong")
def test_rounds():
    assert round(0.5) == 1
