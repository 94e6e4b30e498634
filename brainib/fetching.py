"""``brainib fetch``: public data, through nilearn."""

from pathlib import Path
from typing import Literal

from brainib_core.errors import BrainibError


def fetch_abide(
    out: str | Path = "data",
    *,
    atlas: Literal["aal", "ho"] = "aal",
    url: str | None = None,
    quiet: bool = False,
) -> tuple[Path, Path]:
    """Download the 871 quality-checked ABIDE I time series (C-PAC, band-passed, global signal kept).

    Files that are already there are not fetched again. The data are under CC BY-NC-SA 3.0.

    Parameters
    ----------
    out
        Where to put them.
    atlas
        AAL-116 or Harvard-Oxford.
    url
        A mirror of the Preprocessed Connectomes Project's ``ABIDE_Initiative`` folder.
    quiet
        Print nothing.

    Returns
    -------
    scans, participants
        The first two arguments of ``simulate``.
    """
    from nilearn.datasets import fetch_abide_pcp  # Seconds of imports that only this command needs.

    # nilearn would put every atlas in one folder, where each subject would have several scans.
    folder, derivative = Path(out) / f"abide-{atlas}", f"rois_{atlas}"
    try:
        fetch_abide_pcp(
            data_dir=folder, band_pass_filtering=True, derivatives=[derivative], url=url, verbose=int(not quiet)
        )
    except OSError as error:  # Which every error of `requests` is.
        raise BrainibError(
            f"The download failed: {error}\nCheck the network and run the command again; it keeps what it has."
        ) from error
    root = folder / "ABIDE_pcp"
    return root / "cpac" / "filt_noglobal", root / "Phenotypic_V1_0b_preprocessed1.csv"
