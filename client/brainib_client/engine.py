"""Running a site's jobs side by side."""

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import CancelledError, Executor, ThreadPoolExecutor
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray

from brainib_core.errors import BrainibError
from brainib_core.models.registry import build_model
from brainib_core.protocol.codes import Code, Refusal
from brainib_core.protocol.study import Study
from brainib_core.training.flat import FlatModel
from brainib_core.training.hardware import Hardware
from brainib_core.training.transfer import upload


class OutOfMemory(Refusal, BrainibError):
    """The least that a task needs does not fit on the GPU. A coordinator gets the code, and a user here the message."""

    def __init__(self) -> None:
        super().__init__(Code.OUT_OF_MEMORY, "The GPU's memory is too small. Free some of it, or use --device cpu.")
        self.args = (self.explanation,)


class Engine:
    """Worker threads that each own a copy of the study's model.

    PyTorch's gradients change with its thread count, so a job gets exactly one thread and the cores are
    filled with several jobs. The result is then the same for any number of workers.

    One thread feeds a GPU: more would only wait for the interpreter lock, and each would record its own graphs.
    """

    def __init__(self, study: Study, hardware: Hardware) -> None:
        self.hardware = hardware
        self._study = study
        self.running = True
        self._local, self._models = threading.local(), list[FlatModel]()
        self._threads_before = torch.get_num_threads()
        torch.set_num_threads(1)
        self._pool = ThreadPoolExecutor(hardware.workers, "brainib-job", torch.set_num_threads, (1,))
        self._device = self._pool
        if hardware.device.type == "cuda":
            self._device = ThreadPoolExecutor(1, "brainib-gpu", torch.set_num_threads, (1,))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.running = False
        for pool in (self._device, self._pool):
            pool.shutdown(cancel_futures=True)
        for flat in self._models:  # Left to the garbage collector, graphs could be freed amid a later capture.
            flat.replays.stop()
        torch.set_num_threads(self._threads_before)

    def model(self, weights: NDArray[np.float32] | None = None, study: Study | None = None) -> FlatModel:
        """Return the calling thread's copy of the model, or of a stage's, holding ``weights`` if given."""
        study = study or self._study
        settings = study.model
        if not hasattr(self._local, settings.name):
            model = build_model(settings, study.regions, study.extras)
            setattr(self._local, settings.name, own := FlatModel(model.to(self.hardware.device)))
            self._models.append(own)
        flat: FlatModel = getattr(self._local, settings.name)
        if weights is not None:
            flat.state.copy_(upload(weights.copy(), self.hardware.device))
        return flat

    def run[Item, Result](self, task: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        """Apply ``task`` to each item on the workers, or on the GPU's thread."""
        return self._map(self._device, task, items)

    def run_on_cores[Item, Result](self, task: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        """Apply a ``task`` that keeps a core busy to each item on the workers, whatever the device."""
        return self._map(self._pool, task, items)

    def _map[Item, Result](self, pool: Executor, task: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        try:
            return list(pool.map(task, items))
        except torch.OutOfMemoryError as error:
            raise OutOfMemory from error
        except CancelledError, RuntimeError:
            if not self.running:  # Ctrl-C is no failure of the site's.
                raise Refusal(Code.STOPPED) from None
            raise
