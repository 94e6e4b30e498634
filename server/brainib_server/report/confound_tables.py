"""The tables of what else could explain a result: age, sex and motion, and the sites."""

import pandas as pd

from brainib_core.explain.plan import COVARIATES
from brainib_server.explanations.record import Summary
from brainib_server.report.edge_tables import flattened
from brainib_server.report.run import Run


def confound_tables(run: Run) -> dict[str, pd.DataFrame]:
    """Return each table that the run has rows for."""
    if not run.explanations:
        return {}
    summary, sizes, tables = run.explanations.summary, run.results.sizes, {}
    if "covariates" in summary.scores:
        tables["covariates"] = _covariates(summary)
    if summary.site_shares:
        shares = pd.DataFrame(summary.site_shares.items(), columns=["quantity", "share"]).astype({"share": float})
        tables["site-shares"] = shares.assign(chance=(len(sizes) - 1) / (sum(sizes.values()) - 1))
    return tables


def _covariates(summary: Summary) -> pd.DataFrame:
    """Leave the accuracy out: these scores have no threshold."""
    rows = []
    for name in ("whole", "covariates", *COVARIATES):
        row: dict[str, object] = {"predictor": "model" if name == "whole" else name}
        if score := summary.scores.get(name):
            row |= score.model_dump(include={"auc", "auc_interval"})
        if score and name != "whole":
            low, high = score.change_interval
            row |= {"model_lead": -score.change, "model_lead_interval": (-high, -low)}
        rows.append(flattened(row))
    table = pd.DataFrame(rows)
    return table.assign(sites=table["predictor"].map(summary.predictors))
