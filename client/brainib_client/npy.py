"""Opening an npy file that may be damaged."""

from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
from numpy.typing import NDArray


def map_array(path: Path) -> NDArray[Any]:
    """Mapping checks the header against the file before anything is allocated, and never unpickles.

    Raises ``OSError`` or ``ValueError``.
    """
    try:
        with np.errstate(over="ignore"):
            return np.asarray(np.lib.format.open_memmap(path, mode="r"))
    # The header is a Python literal, and Python's parser reports deep nesting as a lack of memory.
    except EOFError, IndexError, MemoryError, OverflowError, RecursionError, SyntaxError, TokenError, TypeError:
        pass
    raise ValueError("its header is damaged")
