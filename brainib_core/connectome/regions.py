"""The atlases whose region tables ship with the package."""

import csv
from functools import cache
from importlib.resources import files

from brainib_core.errors import BrainibError

ATLASES = ("aal116", "power264")


def atlas_name(name: str) -> str:
    """Return the atlas that ``name`` means: ``AAL``, ``aal-116`` and ``aal116`` are the same."""
    plain = "".join(filter(str.isalnum, name.casefold()))
    for atlas in ATLASES:
        if plain in (atlas, atlas.rstrip("0123456789")):
            return atlas
    raise BrainibError(
        f"Unknown atlas {name!r}. Choose {' or '.join(ATLASES)}, or name none: regions are then numbered."
    )


@cache
def region_table(atlas: str) -> tuple[dict[str, str], ...]:
    """Return one row for each region of the atlas, in order."""
    text = files(__package__).joinpath("atlases", f"{atlas_name(atlas)}.csv").read_text(encoding="utf-8")
    return tuple(csv.DictReader(text.splitlines()))
