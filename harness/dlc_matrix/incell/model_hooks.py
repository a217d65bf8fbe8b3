"""Summarises what each module of a torch model returns, for the `record_model` fixture."""

import functools
import itertools
import sys
import threading
from collections.abc import Mapping
from contextlib import contextmanager
from typing import Any, Dict, Iterator, List, Optional, Set

Summary = Dict[str, Any]

_MAX_CALLS = 2000
_MAX_OUTPUTS = 4
_SKETCH_SIZE = 8
# Tensors are copied to the CPU in pieces of this many elements. Of a larger parameter, only a sample is read.
_PIECE_SIZE = 2**20
_PRIME = 2**31 - 1


class ModelRecorder:
    """Collects the calls of a model's modules, in the order in which they return."""

    def __init__(self) -> None:
        self.calls: List[Summary] = []
        self.truncated = False
        self._seen: Set[str] = set()
        self._thread = threading.get_ident()
        self._running: List[Summary] = []

    @contextmanager
    def attach(self, model: Any) -> Iterator[None]:
        handles = []
        try:
            for name, module in model.named_modules():
                # TorchScript modules do not take hooks.
                if not isinstance(module, sys.modules["torch"].jit.ScriptModule):
                    handles.append(module.register_forward_pre_hook(_Hook(self._enter, name)))
                    handles.append(module.register_forward_hook(_Hook(self._leave, name)))
            yield
        finally:
            self._running = []
            for handle in handles:
                handle.remove()

    def _is_recording(self) -> bool:
        # Calls in other threads, such as those of DataParallel, have no reproducible order.
        if threading.get_ident() != self._thread:
            return False
        self.truncated = self.truncated or len(self.calls) >= _MAX_CALLS
        return not self.truncated

    def _enter(self, name: str, module: Any, arguments: Any) -> None:
        if not self._is_recording():
            return
        # The input is read now, because the module may change it in place.
        call: Summary = {"module": name, "type": type(module).__name__, "inputs": _summarize_all(arguments, 1)}
        if name not in self._seen:
            self._seen.add(name)
            parameters = ((key, _summarize(_sample(value))) for key, value in module.named_parameters(recurse=False))
            call["parameters"] = {key: summary for key, summary in parameters if summary}
        self._running.append(call)

    def _leave(self, name: str, module: Any, arguments: Any, output: Any) -> None:
        while self._running and self._is_recording():
            # A module that raised an exception never returned, and may still be on the stack.
            call = self._running.pop()
            if call["module"] == name:
                self.calls.append(dict(call, depth=len(self._running), outputs=_summarize_all(output, _MAX_OUTPUTS)))
                return


class _Hook:
    """A hook that does nothing in a copy of the model, so that a test can still pickle or deep-copy its model."""

    def __init__(self, function: Any = None, name: str = "") -> None:
        self._function = function and functools.partial(function, name)

    def __call__(self, *arguments: Any) -> None:
        if self._function:
            self._function(*arguments)

    def __reduce__(self) -> Any:
        return _Hook, ()


def _find_tensors(value: Any, depth: int = 0) -> Iterator[Any]:
    if isinstance(value, sys.modules["torch"].Tensor):
        yield value
    elif depth < 3 and isinstance(value, (Mapping, list, tuple)):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _find_tensors(item, depth + 1)


def _summarize_all(value: Any, limit: int) -> List[Summary]:
    return list(filter(None, map(_summarize, itertools.islice(_find_tensors(value), limit))))


def _sample(parameter: Any) -> Any:
    try:
        return parameter.detach().reshape(-1)[:: 1 + parameter.numel() // _PIECE_SIZE]
    except (RuntimeError, TypeError, ValueError):
        return parameter


def _summarize(tensor: Any) -> Optional[Summary]:
    """Return a tensor's summary, or None if its values cannot be read, as those of a meta or sparse tensor cannot."""
    try:
        return _compute_summary(tensor.detach())
    except (RuntimeError, TypeError, ValueError):
        return None


def _compute_summary(tensor: Any) -> Summary:
    """Besides plain statistics, the summary has a count sketch.

    Each element is given a fixed pseudo-random sign and added to one of a few sums. The distance between the sketches
    of two tensors estimates the distance between the tensors, even if their means and norms are equal.
    """
    torch = sys.modules["torch"]
    flat = (torch.view_as_real(tensor) if tensor.is_complex() else tensor).reshape(-1)
    sketch = torch.zeros(_SKETCH_SIZE, dtype=torch.float64, device="cpu")
    total = squares = 0.0
    non_finite = 0
    for start in range(0, flat.numel(), _PIECE_SIZE):
        values = flat[start : start + _PIECE_SIZE].cpu().double()
        finite = torch.isfinite(values)
        non_finite += int((~finite).sum())
        # The clamp keeps the squares finite, as JSON requires.
        values = torch.where(finite, values, torch.zeros_like(values)).clamp(-1e100, 1e100)
        total += float(values.sum())
        squares += float((values * values).sum())
        # The signs come from arithmetic, since torch's generators differ between releases and belong to the test.
        positions = torch.arange(start, start + values.numel(), device="cpu")
        hashed = (positions * 48271 + 11) % _PRIME
        signed = values * ((hashed * hashed % _PRIME) % 2 * 2 - 1).double()
        padded = torch.cat([signed, signed.new_zeros(-signed.numel() % _SKETCH_SIZE)])
        sketch += padded.view(-1, _SKETCH_SIZE).sum(0)
    return {
        "shape": [int(size) for size in tensor.shape],
        "dtype": str(tensor.dtype).rpartition(".")[2],
        "total": _round(total),
        "norm": _round(squares**0.5),
        "non_finite": non_finite,
        "sketch": [_round(value) for value in sketch.tolist()],
    }


def _round(value: float) -> float:
    return float("{:.9g}".format(value))
