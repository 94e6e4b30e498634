"""Room for the arrays that have a row for each subject, so that a cohort need not fit in memory."""

import math
import os
import tempfile
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from rich.filesize import decimal
from torch import Tensor

from brainib_core.connectome.slabs import column_slabs, row_slabs
from brainib_core.errors import BrainibError

IN_MEMORY_BYTES = 32_000_000

Values = NDArray[np.float32]


@dataclass(frozen=True)
class Scratch:
    """Maps each large array to a file in a private ``folder``. Without one, everything stays in memory.

    The file has no name, so it is gone when its array is, even after a kill.
    """

    folder: Path | None = None

    def tensor(self, count: int, like: Tensor) -> Tensor:
        """Return room for ``count`` rows like those of a tensor, on its device."""
        shape = count, *like.shape[1:]
        if not (like.is_cpu and self.maps(size := math.prod(shape) * like.itemsize)):
            return like.new_empty(shape)
        return torch.from_numpy(self._mapped(size)).view(like.dtype).view(shape)

    def array(self, rows: int, width: int) -> Values:
        """Return room for [subjects, edges]."""
        return self.tensor(rows, torch.empty(0, width)).numpy()

    def maps(self, size: int) -> bool:
        """Say whether so many bytes go to a file."""
        return self.folder is not None and size > IN_MEMORY_BYTES

    def stacked(self, count: int, batches: Iterable[Sequence[Tensor]]) -> list[Tensor]:
        """Join batches of several tensors, which have ``count`` rows in all."""
        found, start = list[Tensor](), 0
        for batch in batches:
            if not batch or len(batch[0]) == count:
                return list(batch)
            found = found or [self.tensor(count, part) for part in batch]
            for whole, part in zip(found, batch, strict=True):
                whole[start : start + len(part)] = part
            start += len(batch[0])
        return found

    def by_rows(self, compute: Callable[[slice], NDArray[Any]], rows: int, width: int) -> Values:
        """Return [subjects, edges], computed for some subjects at a time."""
        found = self.array(rows, width)
        for slab in row_slabs(rows, width):
            found[slab] = compute(slab)
        return found

    def mapped_rows(self, change: Callable[[Values], NDArray[Any]], edges: Values) -> Values:
        """Return a copy in which ``change`` has altered each subject on their own."""
        return self.by_rows(lambda slab: change(edges[slab]), *edges.shape)

    def mapped_columns(self, change: Callable[[Values], NDArray[Any]], edges: Values) -> Values:
        """Return a copy in which ``change`` has altered each edge on its own."""
        found = self.array(*edges.shape)
        for slab in column_slabs(*edges.shape):
            found[:, slab] = change(edges[:, slab])
        return found

    def joined(self, views: Sequence[Values]) -> Values:
        """Return all views' edges side by side. A single view is not copied."""
        if len(views) == 1:
            return views[0]
        found = self.array(len(views[0]), sum(edges.shape[1] for edges in views))
        return np.concatenate(views, axis=1, out=found)

    def _mapped(self, size: int) -> NDArray[np.uint8]:
        try:
            with tempfile.TemporaryFile(dir=self.folder, prefix=".scratch-") as file:
                if hasattr(os, "posix_fallocate"):  # On a full disk, writing to the map would kill the process.
                    os.posix_fallocate(file.fileno(), 0, size)
                return np.memmap(file, np.uint8, "w+", shape=size)
        except OSError as error:
            raise BrainibError(
                f"{self.folder} has no room for {decimal(size)} of working data ({error.strerror}). Free some space."
            ) from error


IN_MEMORY = Scratch()
