"""CUDA graphs. A step has hundreds of tiny kernels, and launching them takes several times as long as running them."""

import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple
from weakref import WeakSet

import torch
from torch import Tensor

from brainib_core.logs import log
from brainib_core.models.base import View

Step = Callable[[Sequence[View], torch.Generator | None], Sequence[Tensor]]
"""It reads only its arguments and tensors that stay where they are, and never waits for the device."""

_Staged = Callable[[torch.Generator | None], Sequence[Tensor]]

_DEVICE_TYPE, _MOST_GRAPHS = "cuda", 512
_CAPTURING = threading.Lock()  # PyTorch captures one graph at a time.


class _Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    outputs: Sequence[Tensor]


class _Thread(threading.local):
    def __init__(self) -> None:
        self.replays: WeakSet[Replays] = WeakSet()


_OWN = _Thread()


class Replays:
    """Runs one model's steps. On CUDA, the first step of each shape is recorded, and later ones replay it.

    A graph is kept only if it repeats that first step to the bit, so no result depends on when it was recorded.
    ``written`` has the tensors that steps change. The graphs share their memory, so they belong to one thread.
    """

    def __init__(self, written: Sequence[Tensor], *, enabled: bool) -> None:
        device = written[0].device
        self.enabled = enabled and device.type == _DEVICE_TYPE
        self._written = written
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
        if key in self._graphs:
            return self._replay(self._graphs[key], noise)
        return self._record(key, partial(step, staged), noise) if len(self) < _MOST_GRAPHS else step(staged, noise)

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

    def _replay(self, graph: _Graph, noise: torch.Generator | None) -> list[Tensor]:
        if noise is not None:
            self._noise.set_state(noise.get_state())
        graph.graph.replay()
        if noise is not None:
            noise.set_state(self._noise.get_state())
        return _copies(graph.outputs)

    def _record(self, key: Hashable, step: _Staged, noise: torch.Generator | None) -> Sequence[Tensor]:
        """Call a step directly, which also loads what a capture could not. Then record it, and check the graph."""
        before, again = _copies(self._written), _copy(noise)
        with self._aside():
            outputs = step(noise)
        after = _copies(self._written)
        try:
            graph = self._capture(step, noise and self._noise)
            _fill(self._written, before)
            replayed = [*self._replay(graph, again), *self._written, *_position(again)]
            if not all(map(_same, replayed, [*outputs, *after, *_position(noise)])):
                raise RuntimeError("a replay differed from the step itself")
            self._graphs[key] = graph
        except RuntimeError as error:
            cause = "GPU memory ran out" if isinstance(error, torch.OutOfMemoryError) else str(error).split("\n")[0]
            log.warning("Going on without CUDA graphs, more slowly: %s.", cause)
            self.stop()
            _fill(self._written, after)
        return outputs

    def _capture(self, step: _Staged, noise: torch.Generator | None) -> _Graph:
        """This runs nothing. ``torch.cuda.graph`` would also empty the allocator's cache each time."""
        graph = torch.cuda.CUDAGraph()
        with _CAPTURING, self._aside():
            graph.register_generator_state(self._noise)
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                return _Graph(graph, step(noise))
            finally:
                graph.capture_end()

    @contextmanager
    def _aside(self) -> Iterator[None]:
        """Work in turn on another stream, since the default one cannot be captured."""
        usual = torch.cuda.current_stream()
        self._stream.wait_stream(usual)
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            usual.wait_stream(self._stream)


def _copies(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [tensor.clone() for tensor in tensors]


def _fill(tensors: Sequence[Tensor], values: Sequence[Tensor]) -> None:
    for tensor, own in zip(tensors, values, strict=True):
        tensor.copy_(own)


def _copy(noise: torch.Generator | None) -> torch.Generator | None:
    return noise and torch.Generator(noise.device).set_state(noise.get_state())


def _position(noise: torch.Generator | None) -> list[Tensor]:
    return [] if noise is None else [noise.get_state()]


def _same(first: Tensor, second: Tensor) -> bool:
    return first.allclose(second, rtol=0, atol=0, equal_nan=True)


def stop_replays() -> bool:
    """Stop all that the calling thread has, and say whether any was still in use."""
    running = [replays for replays in _OWN.replays if replays.enabled]
    for replays in running:
        replays.stop()
    return bool(running)
