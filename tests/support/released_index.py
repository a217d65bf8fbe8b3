"""The packages that tests/unit/formats/1/locked-project/matrix.lock was resolved against."""


def add_released_packages(index):
    index.add("torch", "2.1.0", "2.6.0", "2.8.0")
    index.add("torchaudio", "2.6.0", requires=["torch==2.6.0"])
    index.add("torchaudio", "2.8.0", requires=["torch==2.8.0"])
    index.add("torchaudio", "2.11.0")
    index.add("numpy", "1.26.4", "2.3.0")
    index.add("lib", "1.0.0", "1.1.0", "1.2.0", "2.0.0")
    index.add("helper", "1.0.0", "2.0.0")
    index.add("forked", "1.0.0")
    index.add("wheel", "1.0.0")
