"""Reading NIfTI images one volume at a time, after checking what their headers claim."""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from isal import igzip
from isal.igzip_lib import IsalError
from numpy.typing import NDArray

from brainib_client.exclusions import UNREADABLE, Unusable

MAX_VOXELS = 20_000_000
MAX_VOLUMES = 10_000
MAX_BYTES = 50_000_000_000
_MAX_OFFSET = 100_000_000
_MAX_SIDE = 2_048
_READ_AHEAD, _READ_AHEAD_VOXELS = 8, 8_000_000
_BEST_DEFLATE = 1_032
_SECONDS = {"sec": 1.0, "msec": 1e-3, "usec": 1e-6}
_SCANNER_CODE, _MNI_CODE = 1, 4

Affine = NDArray[np.float64]
Shape = tuple[int, int, int]


class Grid(NamedTuple):
    """Where an image's voxels lie. It can be a key."""

    shape: Shape
    matrix: tuple[float, ...]

    @classmethod
    def of(cls, shape: Sequence[int], affine: Affine) -> Grid:
        """Return the grid of a 4 x 4 map from voxels to millimetres."""
        return cls((int(shape[0]), int(shape[1]), int(shape[2])), tuple(affine.ravel().tolist()))

    @property
    def affine(self) -> Affine:
        """The map from voxels to millimetres."""
        return np.array(self.matrix).reshape(4, 4)

    @property
    def voxel_sizes(self) -> NDArray[np.float64]:
        """Each axis's step in millimetres."""
        return np.asarray(np.linalg.norm(self.affine[:3, :3], axis=0))

    def equals(self, other: Grid) -> bool:
        """Compare, allowing for rounding in a header."""
        return self.shape == other.shape and np.allclose(self.matrix, other.matrix, atol=1e-2)

    def millimetres(self, voxels: NDArray[Any]) -> NDArray[np.float64]:
        """Return where [n, 3] voxels lie."""
        return np.asarray(voxels @ self.affine[:3, :3].T + self.affine[:3, 3])

    def nearest(self, points: NDArray[np.float64]) -> NDArray[np.intp]:
        """Return the voxel of each of [n, 3] points, numbered as in the file, and -1 outside the grid."""
        voxels = np.rint((points - self.affine[:3, 3]) @ np.linalg.inv(self.affine[:3, :3]).T).astype(np.intp)
        inside = ((voxels >= 0) & (voxels < self.shape)).all(axis=1)
        numbers = np.ravel_multi_index(tuple(voxels.T), self.shape, mode="clip", order="F")
        return np.asarray(np.where(inside, numbers, -1))


class Header(NamedTuple):
    """``step`` is the fourth dimension's, in seconds if ``timed``. ``oriented`` is false without a qform or sform."""

    path: Path
    grid: Grid
    volumes: int
    dtype: np.dtype[Any]
    offset: int
    slope: float
    intercept: float
    step: float
    timed: bool
    oriented: bool
    says_mni: bool
    says_scanner: bool
    slice_axis: int | None


def read_header(path: Path) -> Header:
    """Read a header, or raise ``Unusable`` if it is none or claims more than the limits or than the file can hold."""
    # A tenth of a second that ready time series need not wait for.
    from nibabel.nifti1 import Nifti1Header
    from nibabel.nifti2 import Nifti2Header
    from nibabel.spatialimages import HeaderDataError

    with _opened(path) as file:
        block, packed, size = file.read(540), isinstance(file, igzip.IGzipFile), path.stat().st_size
        kinds = (Nifti1Header, Nifti2Header)
        if not (kind := next((kind for kind in kinds if kind.may_contain_header(block)), None)):
            raise ValueError("it is no NIfTI image")
        header = kind(block[: kind.sizeof_hdr], check=False)
        try:
            shape, dtype = [*map(int, header.get_data_shape()), 1], header.get_data_dtype()
            affine, (slope, intercept) = header.get_best_affine(), header.get_slope_inter()
            offset, unit = max(header.get_data_offset(), kind.single_vox_offset), header.get_xyzt_units()[1]
        except (KeyError, OverflowError, HeaderDataError) as error:
            raise ValueError(f"its header is damaged ({error})") from error
        claim = f"its header claims {' x '.join(map(str, shape[:-1]))} values"
        if len(shape) < 4 or min(shape) < 1 or math.prod(shape[4:]) > 1 or dtype.kind not in "fiu":
            raise ValueError(f"{claim} of {dtype}, which is no 3D or 4D image")
        voxels, total = math.prod(shape[:3]), math.prod(shape) * dtype.itemsize
        if voxels > MAX_VOXELS or shape[3] > MAX_VOLUMES or total > MAX_BYTES or offset > _MAX_OFFSET:
            limits = f"{MAX_VOXELS:,} voxels, {MAX_VOLUMES:,} volumes and {MAX_BYTES // 10**9} GB"
            raise ValueError(f"{claim}, and the limits are {limits}")
        if max(shape[:3]) > _MAX_SIDE:
            raise ValueError(f"{claim}, and the limit is {_MAX_SIDE:,} voxels a side")
        if offset + total > size * (_BEST_DEFLATE if packed else 1):
            raise ValueError(f"{claim}, more than its {size:,} bytes can hold. Copy it again")
        if not (np.isfinite(affine).all() and 1e-3 < abs(np.linalg.det(affine)) < 1e5):
            raise ValueError("its header gives the voxels no size in millimetres")
    codes = int(header["sform_code"]), int(header["qform_code"])
    return Header(
        path=path,
        grid=Grid.of(shape, affine),
        volumes=shape[3],
        dtype=dtype,
        offset=offset,
        slope=slope or 1.0,
        intercept=intercept or 0.0,
        step=float(header["pixdim"][4]) * _SECONDS.get(unit, 1.0),
        timed=unit in _SECONDS,
        oriented=any(codes),
        says_mni=(codes[0] or codes[1]) == _MNI_CODE,
        says_scanner=(codes[0] or codes[1]) == _SCANNER_CODE,
        slice_axis=header.get_dim_info()[2],
    )


def stream(header: Header) -> Iterator[NDArray[Any]]:
    """Yield each volume's values, flat and as in the file. The next volume may overwrite them."""
    size = math.prod(header.grid.shape)
    depth = min(header.volumes, _READ_AHEAD, max(_READ_AHEAD_VOXELS // size, 1))
    with _opened(header.path) as file, ThreadPoolExecutor(1) as reader:  # It inflates while the caller computes.

        def fill(stored: NDArray[Any]) -> NDArray[Any]:
            if file.readinto(stored.view(np.uint8)) < stored.nbytes:  # type: ignore[attr-defined]
                raise EOFError
            return stored

        file.seek(header.offset)
        pending = deque(reader.submit(fill, stored) for stored in np.empty((depth, size), header.dtype))
        for at in range(header.volumes):
            stored, plain = pending.popleft().result(), (header.slope, header.intercept) == (1, 0)
            yield stored if plain else stored * np.float64(header.slope) + header.intercept
            if at + depth < header.volumes:
                pending.append(reader.submit(fill, stored))
        file.read(1)  # gzip tests its checksum at the end.


def read_volume(path: Path) -> tuple[NDArray[np.float64], Grid]:
    """Return a 3D image as [x, y, z]."""
    if (header := read_header(path)).volumes > 1:
        raise Unusable(UNREADABLE, f"{path.name}: it has {header.volumes} volumes, and should have one")
    (values,) = stream(header)
    return values.astype(np.float64).reshape(header.grid.shape, order="F"), header.grid


@contextmanager
def _opened(path: Path) -> Iterator[IO[bytes]]:
    """Inflating is most of a scan's time, and ISA-L is three times as fast as zlib."""
    try:
        with igzip.open(path) if path.suffix.casefold() == ".gz" else path.open("rb") as file:
            yield file
    except EOFError as error:
        raise Unusable(UNREADABLE, f"{path.name}: it ends too early. Copy it again") from error
    except (OSError, ValueError, IsalError) as error:  # type: ignore[misc]
        raise Unusable(UNREADABLE, f"{path.name}: {error}") from error
