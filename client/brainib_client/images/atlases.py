"""Atlases as places in the brain: a label image, or spheres around coordinates."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from brainib_client.images.nifti import Grid
from brainib_core.connectome.regions import Regions

Points = NDArray[np.float64]
Indices = NDArray[np.intp]


class Atlas(ABC):
    """``regions`` describes them in order. ``grid`` is a label image's own."""

    regions: Regions
    grid: Grid | None = None

    @abstractmethod
    def voxels(self, grid: Grid) -> list[Indices]:
        """Return each region's voxels on a scan's grid, numbered as in the file. A region may have none."""

    @abstractmethod
    def points(self) -> tuple[Points, Indices]:
        """Return points that fill the regions evenly, and the region of each."""

    @cached_property
    def digest(self) -> str:
        """A hash of where the regions lie."""
        return hashlib.sha256(b"".join(part.tobytes() for part in self.points())).hexdigest()

    @cached_property
    def centres(self) -> Points:
        """Each region's centre, which is NaN for one that the atlas lacks."""
        points, owners = self.points()
        count = len(self.regions.names)
        sums = np.column_stack([np.bincount(owners, axis, count) for axis in points.T])
        with np.errstate(invalid="ignore"):
            return np.asarray(sums / np.bincount(owners, minlength=count)[:, None])

    @cached_property
    def identity(self) -> tuple[str, ...]:
        """Names for the regions that differ between two versions of an atlas, whatever they are called."""
        return tuple("{:.0f}/{:.0f}/{:.0f}".format(*centre) for centre in np.round(self.centres + 1e-6) + 0.0)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.digest}, {len(self.regions.names)})"


class Labels(Atlas):
    """An image in which region i has the value ``codes[i]``. A code that it lacks keeps its place."""

    grid: Grid

    def __init__(self, image: NDArray[np.int64], grid: Grid, codes: Sequence[int], regions: Regions) -> None:
        self.regions, self.grid = regions, grid
        present = np.unique(image)
        places = {code: at for at, code in enumerate(codes, start=1)}
        numbers = np.array([places.get(code, 0) for code in present.tolist()], np.int16)
        self._numbers = numbers[np.searchsorted(present, image)]

    def voxels(self, grid: Grid) -> list[Indices]:
        import nibabel
        from nilearn.image import resample_img
        from nilearn.image.resampling import BoundingBoxError

        numbers = self._numbers
        if not grid.equals(self.grid):
            image = nibabel.Nifti1Image(numbers, self.grid.affine)
            try:
                numbers = np.asarray(resample_img(image, grid.affine, grid.shape, interpolation="nearest").dataobj)
            except BoundingBoxError:  # The two do not overlap.
                numbers = np.zeros(grid.shape, numbers.dtype)
        inside = np.flatnonzero(flat := numbers.ravel(order="F"))
        sizes = np.bincount(flat[inside], minlength=len(self.regions.names) + 1)
        return np.split(inside[flat[inside].argsort(kind="stable")], sizes.cumsum()[1:-1])

    def points(self) -> tuple[Points, Indices]:
        voxels = np.argwhere(self._numbers)
        return self.grid.millimetres(voxels), self._numbers[tuple(voxels.T)].astype(np.intp) - 1


class Spheres(Atlas):
    """A sphere around each of the regions' coordinates. On a coarse grid it has at least the nearest voxel."""

    def __init__(self, regions: Regions, radius: float) -> None:
        self.regions, self._seeds, self._radius = regions, np.array(regions.coordinates), radius

    def voxels(self, grid: Grid) -> list[Indices]:
        inverse = np.linalg.inv(grid.affine)
        reach = np.ceil(self._radius * np.linalg.norm(inverse[:3, :3], axis=1)).astype(int) + 1
        box = np.indices(tuple(2 * reach + 1)).reshape(3, -1).T - reach
        found = []
        for seed in self._seeds:
            around = grid.millimetres(box + np.rint(inverse[:3, :3] @ seed + inverse[:3, 3]))
            within = (np.square(around - seed).sum(axis=1) <= self._radius**2) | ~box.any(axis=1)
            found.append((voxels := grid.nearest(around[within]))[voxels >= 0])
        return found

    def points(self) -> tuple[Points, Indices]:
        cube = np.indices((9, 9, 9)).reshape(3, -1).T / 4 - 1
        ball = self._radius * cube[np.square(cube).sum(axis=1) <= 1]
        return (self._seeds[:, None] + ball).reshape(-1, 3), np.arange(len(self._seeds)).repeat(len(ball))
