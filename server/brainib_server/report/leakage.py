"""What a model gives away and what is guaranteed, in plain words. The terminal and the report say the same."""

from brainib_server.results import RunResults


def on_membership(results: RunResults) -> str:
    """Give the membership check's verdict. Runs from before it existed have none."""
    if not (found := results.membership):
        return ""
    if not found.auc_interval:
        return f"The membership check has no result. {found.note}"
    verdict = "The model gives away" if found.gives_away else "The membership check cannot tell"
    rate = found.true_positive_rate
    return (
        f"{verdict} who was trained on: the attack's AUC is {found.auc:.3f} (95% CI {found.auc_interval[0]:.3f} to "
        f"{found.auc_interval[1]:.3f}). "
        + (str(found.note) if rate is None else f"At 1% false positives it finds {rate:.1%} of the members.")
    )


def on_guarantee(results: RunResults) -> str:
    """State epsilon and delta, and what they rest on."""
    if not (given := results.privacy):
        return ""
    reliance = "That does not rely on other sites' noise."
    if given.relies_on_other_sites:
        reliance = (
            "That relies on every site adding its share of the noise, and on the observer knowing none of the shares. "
            f"One site's share alone gives epsilon {given.epsilon_alone:.3g}."
        )
    return (
        f"The whole study is differentially private for each subject, with epsilon {given.epsilon:g} and delta "
        f"{given.delta:g}. {reliance}"
    )
