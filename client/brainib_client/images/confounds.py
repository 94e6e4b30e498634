"""A run's head motion and tissue signals, from fMRIPrep's confounds or from realignment parameters."""

import shutil
import tempfile
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from brainib_client.exclusions import BAD_CONFOUNDS, Unusable
from brainib_client.timeseries import check_tsv, read_series
from brainib_core.protocol.denoising import Denoising

_PARAMETERS = ("trans_x", "trans_y", "trans_z", "rot_x", "rot_y", "rot_z")
_HEAD_RADIUS = 50
_NILEARN = threading.Lock()

Columns = NDArray[np.float64]


class Confounds(NamedTuple):
    """``motion`` has translations in millimetres, then rotations in radians. ``unsteady`` volumes come first."""

    motion: Columns | None = None
    displacement: Columns | None = None
    tissues: dict[str, Columns] = {}
    unsteady: int = 0


@contextmanager
def quiet_nilearn() -> Iterator[None]:
    """Call nilearn without its advice to programmers. Warning filters are global, so one thread at a time."""
    with _NILEARN, warnings.catch_warnings(action="ignore"):
        yield


def wanted_tissues(recipe: Denoising) -> list[str]:
    """Return the tissue signals that a recipe regresses out, by fMRIPrep's names."""
    return ["white_matter", "csf"] * recipe.tissue + ["global_signal"] * recipe.global_signal


def from_motion(motion: Columns) -> Confounds:
    """Add the framewise displacement of Power et al. (2012). The first volume has none."""
    steps = np.abs(np.diff(motion, axis=0, prepend=np.nan))
    return Confounds(motion, steps[:, :3].sum(axis=1) + _HEAD_RADIUS * steps[:, 3:].sum(axis=1))


def read_motion(path: Path) -> Confounds:
    """Read realignment parameters: by their names, else in the order and units of SPM, FSL (.par) or AFNI (.1D)."""
    try:
        series = read_series(path, len(_PARAMETERS))  # A steady drift is no index.
    except Unusable as problem:
        raise Unusable(BAD_CONFOUNDS, problem.detail) from None
    values, header = series.values, series.column_names or ()
    if set(keys := [name.replace("_", "") for name in _PARAMETERS]) <= set(header):
        values = values[:, [header.index(key) for key in keys]]
    elif values.shape[1] == 6 and path.suffix.casefold() in (".par", ".1d"):
        turns = np.radians(values[:, :3]) if path.suffix.casefold() == ".1d" else values[:, :3]
        values = np.hstack([values[:, 3:], turns])
    if values.shape[1] != 6 or not np.isfinite(values).all():
        raise Unusable(BAD_CONFOUNDS, f"{path.name} should have six numbers for each volume, without gaps")
    return from_motion(values)


def read_fmriprep(path: Path, recipe: Denoising) -> Confounds:
    """Read the columns that a recipe needs."""
    from nilearn.interfaces.fmriprep import load_confounds

    strategy = ["motion", *["wm_csf"] * recipe.tissue, *["global_signal"] * recipe.global_signal]
    try:
        check_tsv(path)
        # nilearn finds the file by an image's name, and gives up where a subject has task-rest beside task-rest_acq-x.
        with tempfile.TemporaryDirectory() as alone, quiet_nilearn():
            shutil.copyfile(path, Path(alone, "sub-x_desc-confounds_timeseries.tsv"))
            image = Path(alone, "sub-x_desc-preproc_bold.nii.gz")
            table, steady = load_confounds(str(image), strategy, motion="basic", demean=False)
        needed = table[[*_PARAMETERS, *wanted_tissues(recipe)]].astype(np.float64)
        own = pd.read_csv(path, sep="\t", usecols=lambda name: name == "framewise_displacement", dtype=np.float64)
    except FileNotFoundError:
        raise Unusable(BAD_CONFOUNDS, f"{path.name} is missing") from None
    except KeyError as error:
        raise Unusable(BAD_CONFOUNDS, f"{path.name} lacks a column that the recipe needs: {error.args[0]}") from error
    except (OSError, ValueError, IndexError, TypeError) as error:
        raise Unusable(BAD_CONFOUNDS, f"{path.name}: {' '.join(str(error).split())[:200]}") from error
    if gaps := [str(name) for name in needed if not np.isfinite(needed[name]).all()]:
        raise Unusable(BAD_CONFOUNDS, f"{path.name} has gaps in {', '.join(gaps)}")
    found = from_motion(needed[list(_PARAMETERS)].to_numpy())
    return found._replace(
        displacement=own.to_numpy().ravel() if own.notna().to_numpy().any() else found.displacement,
        tissues={name: needed[name].to_numpy() for name in wanted_tissues(recipe)},
        unsteady=0 if steady is None else int(steady[0]) if len(steady) else len(needed),
    )
