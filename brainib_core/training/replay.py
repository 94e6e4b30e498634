"""CUDA graphs. A step has hundreds of tiny kernels, and launching them takes several times as long as running them."""

import threading
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from typing import NamedTuple
from weakref import WeakSet

import torch
from torch import Tensor

from brainib_core.logs import log
from brainib_core.models.base import View

Step = Callable[[Sequence[View], torch.Generator | None], Sequence[Tensor]]
"""It reads only its arguments and tensors that stay where they are, and never waits for the device."""

_DEVICE_TYPE, _MOST_GRAPHS = "cuda", 512
_CAPTURING = threading.Lock()  # PyTorch captures one graph at a time.


class _Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    outputs: Sequence[Tensor]


class _Device(threading.local):
    def __init__(self) -> None:
        self.replays: WeakSet[Replays] = WeakSet()


_OWN = _Device()


class Replays:
    """Runs one model's steps. On CUDA, a step whose shapes come a second time is recorded, and from then on replayed.

    A replay has the same kernels, inputs and draws as a direct call, so the result is the same to the bit. The graphs
    share their memory, so they must run one at a time: an instance belongs to one thread.
    """

    def __init__(self, device: torch.device, *, enabled: bool) -> None:
        self.enabled = enabled and device.type == _DEVICE_TYPE
        self._seen: set[Hashable] = set()
        self._graphs: dict[Hashable, _Graph] = {}
        self._buffers: dict[Hashable, Tensor] = {}
        if self.enabled:
            self._noise, self._stream = torch.Generator(device), torch.cuda.Stream(device)
            self._pool = torch.cuda.graph_pool_handle()
            _OWN.replays.add(self)

    def __len__(self) -> int:
        return len(self._graphs)

    def run(
        self, name: Hashable, step: Step, inputs: Sequence[View], noise: torch.Generator | None = None
    ) -> Sequence[Tensor]:
        """Return ``step(inputs, noise)``. Steps with the same ``name`` must do the same."""
        if not self.enabled:
            return step(inputs, noise)
        key = name, noise is None, tuple((tensor.shape, tensor.dtype) for view in inputs for tensor in view)
        staged = [
            tuple(self._staged((at, part), own) for part, own in enumerate(view)) for at, view in enumerate(inputs)
        ]
        if key not in self._graphs:
            if key not in self._seen or len(self) >= _MOST_GRAPHS:
                self._seen.add(key)
                return self._aside(lambda: step(staged, noise))  # It also loads what a capture could not.
            if not self._capture(key, lambda: step(staged, None if noise is None else self._noise)):
                return step(staged, noise)
        if noise is not None:
            self._noise.set_state(noise.get_state())
        self._graphs[key].graph.replay()
        if noise is not None:
            noise.set_state(self._noise.get_state())
        return [output.clone() for output in self._graphs[key].outputs]

    def stop(self) -> None:
        """Give back the graphs' memory, and call every step directly from now on."""
        self.enabled = False
        self._graphs.clear()
        self._buffers.clear()

    def _staged(self, place: Hashable, tensor: Tensor) -> Tensor:
        """Copy an input to where the graphs read it. Batches of about the same size share that place."""
        shape = 1 << max(len(tensor) - 1, 0).bit_length(), *tensor.shape[1:]
        if (key := (place, shape, tensor.dtype)) not in self._buffers:
            self._buffers[key] = tensor.new_empty(shape)
        return self._buffers[key][: len(tensor)].copy_(tensor)

    def _aside[Result](self, work: Callable[[], Result]) -> Result:
        """The default stream cannot be captured."""
        usual = torch.cuda.current_stream()
        self._stream.wait_stream(usual)
        try:
            with torch.cuda.stream(self._stream):
                return work()
        finally:
            usual.wait_stream(self._stream)

    def _capture(self, key: Hashable, step: Callable[[], Sequence[Tensor]]) -> bool:
        """Record a step, which runs nothing. ``torch.cuda.graph`` would wait for the device and empty its cache."""
        graph = torch.cuda.CUDAGraph()

        def record() -> Sequence[Tensor]:
            graph.register_generator_state(self._noise)
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                outputs = step()
            except RuntimeError:
                with suppress(RuntimeError):
                    graph.capture_end()
                raise
            graph.capture_end()
            return outputs

        try:
            with _CAPTURING:
                self._graphs[key] = _Graph(graph, self._aside(record))
        except RuntimeError as error:
            cause = "GPU memory ran out" if isinstance(error, torch.OutOfMemoryError) else str(error).splitlines()[0]
            log.warning("Going on without CUDA graphs, more slowly: %s.", cause)
            self.stop()
        return self.enabled


def stop_replays() -> bool:
    """Stop all that the calling thread has, and say whether any was still in use."""
    running = [replays for replays in _OWN.replays if replays.enabled]
    for replays in running:
        replays.stop()
    return bool(running)
