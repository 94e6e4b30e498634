"""Age, sex and motion as numbers. Slopes are fitted within a site, so sites' units and codes need not agree."""

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from brainib_client.store import Subject
from brainib_client.table import is_missing, number, value_key
from brainib_core.explain.plan import COVARIATES

_SEXES = {"male": "m", "man": "m", "boy": "m", "female": "f", "woman": "f", "girl": "f", "w": "f"}
FEMALE, MALE = "f", "m"
_NEITHER = {"o", "other", "u", "unknown", "x", "d", "diverse", "intersex", "non-binary", "nonbinary"}
# BIDS caps an age as 89+, and DICOM writes 034Y.
_YEARS = re.compile(r"\s*(\+|y|yrs?|years?)$", re.IGNORECASE)


class Coding(NamedTuple):
    """A table's column for each covariate, and its codes of sex. The first two of those stand for 0 and 1."""

    columns: dict[str, str]
    sexes: list[str]

    @classmethod
    def of(cls, subjects: Sequence[Subject], columns: Mapping[str, str]) -> Coding:
        """Put the two commonest codes of sex first."""
        codes = map(_sex_code, _cells(subjects, columns["sex"])) if "sex" in columns else ()
        common = [code for code, _ in Counter(sorted(filter(None, codes))).most_common()]
        return cls(dict(columns), sorted(common[:2]) + common[2:])

    def values(self, subjects: Sequence[Subject]) -> NDArray[np.float64]:
        """Return [subjects, covariates], with NaN where a value is missing or is no number."""
        values = np.full((len(subjects), len(COVARIATES)), np.nan)
        for name, column in self.columns.items():
            read = self._sex if name == "sex" else quantity
            values[:, COVARIATES.index(name)] = list(map(read, _cells(subjects, column)))
        return values

    def knows_sex(self, cell: str) -> bool:
        """Say whether a cell is in these codes, or says that the sex is unknown or neither."""
        return _sex_code(cell) in {"", *self.sexes, *_NEITHER}

    def _sex(self, cell: str) -> float:
        return self.sexes.index(code) if (code := _sex_code(cell)) in self.sexes[:2] else math.nan


def covariate_values(subjects: Sequence[Subject], columns: Mapping[str, str]) -> NDArray[np.float64]:
    """Return [subjects, covariates], in these subjects' own codes of sex."""
    return Coding.of(subjects, columns).values(subjects)


def quantity(cell: str) -> float:
    """Read a number that may be written as an age, or return NaN."""
    return number(_YEARS.sub("", cell))


def named_sexes(cells: Sequence[str], names: Mapping[str, str]) -> list[str] | None:
    """Return ``FEMALE``, ``MALE`` or "" for each cell, or None if the codes and their ``names`` do not say which.

    One known code beside an unknown one settles nothing: next to H, an M is Spanish for a woman.
    """
    words = ["" if is_missing(cell) else value_key(names.get(value_key(cell), cell)) for cell in cells]
    codes = [_SEXES.get(word, word) for word in words]
    if set(codes) - {FEMALE, MALE, "", *_NEITHER} and not {FEMALE, MALE} <= set(codes):
        return None
    return [code if code in (FEMALE, MALE) else "" for code in codes]


def correction_spread(both: NDArray[np.float64]) -> int | None:
    """Return over how many subjects, at the largest one's weight, a change from the first row to the second is spread.

    A change of units or codes hides nobody, and counts as none.
    """
    if not all(len(np.unique(row[np.isfinite(row)])) > 1 for row in both):
        return None
    before, after = np.nan_to_num(both - np.nanmean(both, axis=1, keepdims=True))
    changes = np.square(after - before * (before @ after) / (before @ before))
    return int(changes.sum() / changes.max()) if changes.sum() > 1e-20 * (after @ after) else None


def _cells(subjects: Sequence[Subject], column: str) -> list[str]:
    return [subject.covariates.get(column) or "" for subject in subjects]


def _sex_code(cell: str) -> str:
    return "" if is_missing(cell) else _SEXES.get(value_key(cell), value_key(cell))
