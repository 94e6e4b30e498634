"""A stand-in for CUDA graphs on a CPU: it records PyTorch's operations, and repeats them on the same memory."""

from contextlib import nullcontext
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from brainib_core.models import information

_WAITING = ("_local_scalar_dense", "nonzero", "linalg", "lift_fresh")


def _tensors(values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


class RecordedGraph(TorchDispatchMode):
    """Like a capture, a recording changes nothing, and fails on what would make a GPU's host wait."""

    def __init__(self):
        super().__init__()
        self.operations, self.before = [], {}

    def register_generator_state(self, noise):
        self.noise = noise

    def capture_begin(self, pool, capture_error_mode):
        self.__enter__()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if any(name in str(operation) for name in _WAITING) and "vector_norm" not in str(operation):
            raise RuntimeError(f"{operation} waits for the device")
        if noise := (kwargs := kwargs or {}).get("generator"):
            assert noise._cdata == self.noise._cdata, "the generator is not registered"
        for storage in (tensor.untyped_storage() for tensor in _tensors((args, kwargs))):
            self.before.setdefault(storage.data_ptr(), (storage, storage.clone()))
        given = tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs))
        result = operation(*args, **kwargs)
        if not (operation.is_view or torch.Tag.inplace_view in operation.tags):
            self.operations.append((operation, *given, [tensor.detach() for tensor in _tensors(result)]))
        return result

    def capture_end(self):
        self.__exit__(None, None, None)
        for storage, content in self.before.values():
            storage.copy_(content)

    @torch.no_grad()
    def replay(self):
        for operation, args, kwargs, results in self.operations:
            for place, value in zip(results, _tensors(operation(*args, **kwargs)), strict=True):
                place.copy_(value)


def replay_on_the_cpu(monkeypatch):
    """Make the CPU take a GPU's path through a step."""
    stream = SimpleNamespace(wait_stream=lambda other: None)
    monkeypatch.setattr("brainib_core.training.replay._DEVICE_TYPE", "cpu")
    monkeypatch.setattr(information, "trace_by_eigenvalues", information.trace_by_products)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", RecordedGraph)
    monkeypatch.setattr(torch.cuda, "stream", nullcontext)
    for name in ("Stream", "current_stream", "graph_pool_handle", "set_sync_debug_mode"):
        monkeypatch.setattr(torch.cuda, name, lambda *arguments: stream)
