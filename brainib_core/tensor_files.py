"""Arrays in a safetensors file, with a checked header in its metadata."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from brainib_core.errors import BrainibError
from brainib_core.files import replacing

_KEY = "brainib"


def write_arrays(path: Path, header: BaseModel, arrays: Mapping[str, NDArray[Any]]) -> None:
    """Replace ``path`` durably. The same content gives the same bytes."""
    path.parent.mkdir(exist_ok=True)
    with replacing(path) as partial:
        contiguous = {name: np.asarray(array, order="C") for name, array in arrays.items()}
        save_file(contiguous, partial, {_KEY: header.model_dump_json()})


def read_arrays[Header: BaseModel](
    kind: type[Header], path: str | Path, problem: str, *, header_only: bool = False
) -> tuple[Header, dict[str, NDArray[Any]]]:
    """Return a file's header and arrays, or say ``problem``."""
    try:
        with safe_open(path, "np") as file:
            header = kind.model_validate_json((file.metadata() or {}).get(_KEY, ""))
            return header, {name: file.get_tensor(name) for name in ([] if header_only else file.keys())}
    except (OSError, SafetensorError, ValueError, TypeError, AttributeError) as error:  # numpy lacks some types.
        raise BrainibError(problem) from error
