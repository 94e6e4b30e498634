"""Reading the one array of a MAT file, of version 4 to 7 or of 7.3, which is HDF5."""

import io
import itertools
import math
import struct
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from brainib_client import mat5
from brainib_core.errors import listed

_NUMERIC = ("double", "single", "int", "uint")
_DPARSF = "ROISignals"
_UNREADABLE = "it is not a readable MAT file"
_MAX_VARIABLES, _MAX_CHUNKS = 10_000, 100_000
_DEFLATE, _HARMLESS_FILTERS = 1, (2, 3)  # HDF5's codes. The others shuffle bytes and add a checksum.


def read_variable(path: Path, most_values: int) -> NDArray[Any]:
    """Return DPARSF's signals, or the only numeric array beside single numbers and text. Raises ``ValueError``."""
    from scipy.io.matlab import MatReadError, matfile_version  # A quarter of a second that others need not wait for.

    try:
        with path.open("rb") as file:
            read = (_read_4, _read_5, _read_hdf5)[matfile_version(file)[0]]
        return read(path, most_values)
    except (MatReadError, LookupError, OverflowError, RuntimeError, TypeError, struct.error, zlib.error) as error:
        raise ValueError(_UNREADABLE) from error


def _read_4(path: Path, most_values: int) -> NDArray[Any]:
    from scipy.io import loadmat, whosmat

    file = _Finite(path.read_bytes())  # From a real file, SciPy would allocate whatever a header claims.
    try:
        sizes = {name: math.prod(shape) for name, shape, kind in whosmat(file) if kind.startswith(_NUMERIC)}
    except ValueError as error:
        raise ValueError(_UNREADABLE) from error
    name = _chosen(sizes, most_values)
    return np.asarray(loadmat(_Finite(file.getvalue()), variable_names=[name])[name])


class _Finite(io.BytesIO):
    """A negative size would send SciPy back to an earlier variable, for ever."""

    _seeks = 0

    def seek(self, offset: int, whence: int = 0) -> int:
        self._seeks += 1
        if self._seeks > 4 * _MAX_VARIABLES:
            raise ValueError(_UNREADABLE)
        return super().seek(offset, whence)


def _read_5(path: Path, most_values: int) -> NDArray[Any]:
    found = {one.name: one for one in _few(mat5.variables(path.read_bytes())) if one}
    return found[_chosen({name: math.prod(one.shape) for name, one in found.items()}, most_values)].read()


def _few[Item](variables: Iterable[Item]) -> list[Item]:
    if len(first := list(itertools.islice(variables, _MAX_VARIABLES + 1))) > _MAX_VARIABLES:
        raise ValueError(f"it holds more than {_MAX_VARIABLES:,} variables. Save just one")
    return first


def _chosen(sizes: Mapping[str, int], most_values: int) -> str:
    names = [_DPARSF] if _DPARSF in sizes else [name for name, size in sizes.items() if size > 1]
    if len(names) != 1:
        raise ValueError(f"it holds the arrays {listed(names) or '(none)'}. Save just one, outside any struct")
    if sizes[names[0]] > most_values:
        raise ValueError(f"its array has more than {most_values:,} values")
    return names[0]


def _read_hdf5(path: Path, most_values: int) -> NDArray[Any]:
    try:
        import h5py
    except ModuleNotFoundError:
        raise ValueError("a version 7.3 MAT file needs h5py. Install it, or save the file with -v7") from None

    def is_numeric(entry: Any) -> bool:
        """Values that lie in other files are not the scan's."""
        if not isinstance(entry, h5py.Dataset) or entry.external or entry.is_virtual or "MATLAB_empty" in entry.attrs:
            return False
        # MATLAB names a class in a string of fixed length. HDF5 can hang on a damaged one of any other kind.
        named = "MATLAB_class" in entry.attrs and entry.attrs.get_id("MATLAB_class").dtype.kind == "S"
        kind = np.bytes_(entry.attrs["MATLAB_class"]).decode() if named else "double"
        return entry.dtype.kind in "fiu" and kind.startswith(_NUMERIC)

    try:
        with h5py.File(path, "r", locking=False) as file:
            own = [name for name in _few(file) if isinstance(file.get(name, getlink=True), h5py.HardLink)]
            sizes = {name: math.prod(file[name].shape or ()) for name in own if is_numeric(file[name])}
            _check_chunks(dataset := file[_chosen(sizes, most_values)], most_values)
            return np.asarray(dataset).T  # MATLAB writes columns first.
    except OSError as error:
        raise ValueError(_UNREADABLE) from error


def _check_chunks(dataset: Any, most_values: int) -> None:
    """HDF5 spends kilobytes on each chunk, and inflates one for as long as its stream goes on."""
    if not dataset.chunks:
        return
    count = math.prod(-(-size // step) for size, step in zip(dataset.shape, dataset.chunks, strict=True))
    plan, values = dataset.id.get_create_plist(), math.prod(dataset.chunks)
    packers = [code for at in range(plan.get_nfilters()) if (code := plan.get_filter(at)[0]) not in _HARMLESS_FILTERS]
    if count > _MAX_CHUNKS or count * values > 4 * most_values or packers not in ([], [_DEFLATE]):
        raise ValueError("its array is cut or packed in a way that MATLAB does not use. Save it again, with -v7")
    size = values * dataset.dtype.itemsize

    def check(chunk: Any) -> None:
        if chunk.size > dataset.file.id.get_filesize():
            raise ValueError(_UNREADABLE)
        if packers and not chunk.filter_mask:
            packed = dataset.id.read_direct_chunk(chunk.chunk_offset)[1]
            if not size <= len(zlib.decompressobj().decompress(packed, size + 5)) <= size + 4:  # Four of checksum.
                raise ValueError(_UNREADABLE)

    dataset.id.chunk_iter(check)
