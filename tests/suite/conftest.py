"""A cell has one framework, and gets that one's tests."""

import importlib.util

TESTS_OF = {"torch": ["test_trainer.py", "test_cuda.py"], "tensorflow": ["test_keras.py"]}

collect_ignore = [name for module, names in TESTS_OF.items() if not importlib.util.find_spec(module) for name in names]
