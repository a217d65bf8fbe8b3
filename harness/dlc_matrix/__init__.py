"""Run a GPU test suite across framework, CUDA and transformers versions.

The interface is the `dlc-matrix` command, its files and its pytest plugin. The modules are internal.
"""

__version__ = "0.1.0"
__all__ = ["__version__"]
