"""The methods' account of how images became time series, for the sites that followed the study's recipe."""

from collections.abc import Sequence

from brainib_core.errors import listed
from brainib_core.protocol.denoising import Denoising, Preparation
from brainib_server.report.run import Run

_MOTION = {
    6: "6 motion parameters",
    12: "6 motion parameters with their derivatives",
    24: "24 motion terms (6 parameters, their derivatives, and the squares of both)",
}


def on_denoising(run: Run) -> str:
    """Return the sentences, which claim nothing for any other site."""
    accounts, recipe = run.census.accounts if run.census else {}, run.study.denoising
    if not (sites := [site for site, own in accounts.items() if own.preparation == Preparation.BY_RECIPE]):
        return ""
    everywhere = len(sites) == len(accounts)
    spheres = f" (for the Power atlas, spheres of {recipe.sphere_radius:g} mm radius)"
    spheres *= any(view.atlas == "power264" for view in run.study.views)
    sentences = [
        f"At {'every site' if everywhere else listed(sites, len(sites))}, region time series were extracted from "
        "images as follows.",
        recipe.drop_volumes and f"Each run was cut to start at volume {recipe.drop_volumes + 1}.",
        recipe.smoothing and f"Images were smoothed with a Gaussian kernel of {recipe.smoothing:g} mm FWHM.",
        f"Signals were averaged in each region{spheres}, and a region with less than {recipe.min_coverage:.0%} "
        "coverage counted as missing.",
        _cleaning(recipe),
        recipe.scrub and f"Volumes with a framewise displacement above {recipe.scrub:g} mm were scrubbed.",
        recipe.max_mean_fd
        and f"Scans with a mean framewise displacement above {recipe.max_mean_fd:g} mm were excluded, where motion "
        "estimates were available.",
        "Several runs of a subject were processed separately and concatenated.",
        not everywhere and "This does not describe the other sites' scans.",
    ]
    return " ".join(sentence for sentence in sentences if isinstance(sentence, str) and sentence)


def _cleaning(recipe: Denoising) -> str:
    band = {
        (True, True): f"band-pass filtered at {recipe.high_pass:g} to {recipe.low_pass:g} Hz",
        (True, False): f"high-pass filtered at {recipe.high_pass:g} Hz",
        (False, True): f"low-pass filtered at {recipe.low_pass:g} Hz",
    }.get((recipe.high_pass > 0, recipe.low_pass > 0))
    confounds = [_MOTION[recipe.motion]] if recipe.motion else []
    confounds += ["the white matter and CSF signals"] * recipe.tissue + ["the global signal"] * recipe.global_signal
    steps = ["detrended"] * recipe.detrend + ([f"{band} (Butterworth)"] if band else [])
    steps += [f"cleared by regression of {in_words(confounds)}"] if confounds else []
    if not steps:
        return "They were not detrended or filtered, and no confound was regressed out."
    return f"With nilearn's signal.clean they were {in_words(steps)}."


def in_words(items: Sequence[str]) -> str:
    """Join the items as a sentence would."""
    return f"{', '.join(items[:-1])}, and {items[-1]}" if len(items) > 2 else " and ".join(items)
