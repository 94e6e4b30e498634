"""Running a site's jobs side by side."""

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import CancelledError, ThreadPoolExecutor
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray

from brainib_core.models.registry import build_model
from brainib_core.protocol.codes import Code, Refusal
from brainib_core.protocol.study import Study
from brainib_core.training.flat import FlatModel
from brainib_core.training.hardware import Hardware


class Engine:
    """Worker threads that each own a copy of the study's model.

    PyTorch's gradients change with its thread count, so a job gets exactly one thread and the cores are
    filled with several jobs. The result is then the same for any number of workers.
    """

    def __init__(self, study: Study, hardware: Hardware) -> None:
        self.hardware = hardware
        self._study = study
        self.running = True
        self._local = threading.local()
        self._threads_before = torch.get_num_threads()
        torch.set_num_threads(1)
        self._pool = ThreadPoolExecutor(hardware.workers, "brainib-job", torch.set_num_threads, (1,))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.running = False
        self._pool.shutdown(cancel_futures=True)
        torch.set_num_threads(self._threads_before)

    def model(self, weights: NDArray[np.float32] | None = None, study: Study | None = None) -> FlatModel:
        """Return the calling thread's copy of the model, or of a stage's, holding ``weights`` if given."""
        study = study or self._study
        settings = study.model
        if not hasattr(self._local, settings.name):
            model = build_model(settings, study.regions, study.extras)
            setattr(self._local, settings.name, FlatModel(model.to(self.hardware.device)))
        flat: FlatModel = getattr(self._local, settings.name)
        if weights is not None:
            flat.state.copy_(torch.from_numpy(weights.copy()))
        return flat

    def run[Item, Result](self, task: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        """Apply ``task`` to each item on the workers."""
        try:
            return list(self._pool.map(task, items))
        except CancelledError, RuntimeError:
            if not self.running:  # Ctrl-C is no failure of the site's.
                raise Refusal(Code.STOPPED) from None
            raise
