"""Notes where the CUDA backend would make the host wait for a GPU.

In the interpreter every tensor is in the host's memory, so this watches torch itself, and not our helpers. It sees each
way in which a tensor's values can reach Python or NumPy, and each op that has to fetch a value to know its own shape.
"""

from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

_TO_PYTHON = {"numpy", "tolist", "item", "__array__", "__dlpack__", "__repr__", "__format__"}
_TO_PYTHON |= {"__bool__", "__int__", "__float__", "__index__"}
_NEEDS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class Timeline(list):
    """`kernel`, `read` and `wait`, in order. A wait brings no data, but leaves the GPU idle just the same."""

    inside = False  # of something that has been noted

    def note(self, event, call, *arguments, **keywords):
        if self.inside:
            return call(*arguments, **keywords)
        self.append(event)
        self.inside = True
        try:
            return call(*arguments, **keywords)
        finally:
            self.inside = False

    @property
    def stalls(self):
        """The reads, and the waits that had a kernel to wait for."""
        pairs = zip([None, *self], self, strict=False)
        return [event for before, event in pairs if event == "read" or (before, event) == ("kernel", "wait")]


class _Calls(TorchFunctionMode):
    def __init__(self, timeline):
        super().__init__()
        self._timeline = timeline

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        name, keywords = getattr(function, "__name__", ""), keywords or {}
        if self._timeline.inside or (arguments and getattr(arguments[0], "was_read", False)):
            return function(*arguments, **keywords)
        if name == "cpu" or (name == "to" and any(isinstance(a, str) and a == "cpu" for a in arguments)):
            copy = self._timeline.note("read", function, *arguments, **keywords).clone()
            copy.was_read = True
            return copy
        if name in _TO_PYTHON:
            return self._timeline.note("read", function, *arguments, **keywords)
        if name in ("tensor", "as_tensor") or (name in ("__getitem__", "__setitem__") and _from_host(arguments[1])):
            self._timeline.append("wait")  # torch uploads these from pageable memory, and waits for the copy
        return function(*arguments, **keywords)


def _from_host(index):
    parts = index if isinstance(index, tuple) else (index,)
    return any(hasattr(part, "__len__") and not torch.is_tensor(part) for part in parts)


class _Ops(TorchDispatchMode):
    def __init__(self, timeline):
        super().__init__()
        self._timeline = timeline

    def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
        needs_values = _NEEDS_VALUES.intersection(op.tags)
        if op is torch.ops.aten.index.Tensor:  # its shape depends only on a mask's values
            needs_values = any(index is not None and index.dtype == torch.bool for index in arguments[1])
        if needs_values:
            return self._timeline.note("read", op, *arguments, **(keywords or {}))
        return op(*arguments, **(keywords or {}))


@contextmanager
def watching_the_host():
    """Gives the timeline of this thread."""
    from triton.runtime.interpreter import InterpretedFunction

    timeline, launch = Timeline(), InterpretedFunction.run

    def run(*arguments, **keywords):
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():  # they only slow the interpreter
            return timeline.note("kernel", launch, *arguments, **keywords)

    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(InterpretedFunction, "run", run))
        for module in ("model", "pool"):
            name = f"kvbaton_engine.backends.cuda.{module}.wait"
            stack.enter_context(mock.patch(name, lambda device: timeline.append("wait")))
        stack.enter_context(_Calls(timeline))
        stack.enter_context(_Ops(timeline))
        yield timeline
