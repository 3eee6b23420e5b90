"""When a `Linear.weight_grad` is added to, and in what order. Autograd does this for `.grad`."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator

import torch
from torch import Tensor

from .._runtime.contexts import current_capture
from .._runtime.torch_private import after_backward, backward_reaches, running_node

_lock = threading.Lock()
# By device: the event after the latest addition, and the graph capture that it is in, or 0.
_latest: dict[torch.device, tuple[torch.cuda.Event, int]] = {}


def compiled_backward_reaches(weight: Tensor) -> bool:
    """A compiled graph runs whole, whichever of its inputs' gradients are wanted."""
    node = running_node()
    if node is None or not node.name().startswith("CompiledFunctionBackward"):
        return True
    inputs = [each for each, _ in node.next_functions if each is not None]
    if all(map(backward_reaches, inputs)):
        return True
    for each in inputs:
        leaf = getattr(each, "variable", None)
        if type(leaf) in (Tensor, torch.nn.Parameter) and leaf.data_ptr() == weight.data_ptr():  # type: ignore[union-attr]
            return backward_reaches(each)
    raise RuntimeError(
        "kloss: this backward is for some of a compiled graph's inputs only, and it is not clear "
        "whether weight_grad should be added to. Give the graph the weight as a leaf, or leave "
        "weight_grad out"
    )


@contextlib.contextmanager
def in_turn(buffer: Tensor) -> Iterator[None]:
    """Orders an addition after those on other streams, and before whatever follows backward."""
    if not buffer.is_cuda:
        yield
        return
    device, capture = buffer.device, current_capture(buffer)
    stream, done = torch.cuda.current_stream(device), torch.cuda.Event()
    with _lock:
        if device in _latest and _latest[device][1] == capture:
            stream.wait_event(_latest[device][0])
        yield
        done.record(stream)
        _latest[device] = done, capture
    after_backward(lambda: torch.cuda.current_stream(device).wait_event(done))
