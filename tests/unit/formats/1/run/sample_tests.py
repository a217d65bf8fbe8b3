import pytest
import six


def test_trains(record_metric):
    print("loss=0.5")  # noqa: T201
    record_metric("accuracy", 0.75)


def test_loads_shards():
    if six.__version__ == "1.17.0":
        raise OSError("shard 3 is missing from /data")


@pytest.mark.skip(reason="needs the data set")
def test_evaluates():
    raise NotImplementedError
