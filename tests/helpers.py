import json
import os
import subprocess
import sys
from contextlib import nullcontext
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
import tomli_w
import torch
from sklearn.preprocessing import StandardScaler

import brainib
from brainib_client.cohort import Cohort, LabelCodes
from brainib_client.gate import ReleaseGate, Roll, describe_cohort
from brainib_core.connectome.connectivity import cover_gaps, fisher_z, standardize
from brainib_core.models.registry import build_model
from brainib_core.protocol.requests import RECORD
from brainib_server.explanations.record import load_explanations

COMMAND = [sys.executable, "-m", "brainib"]
slow = pytest.mark.skipif(not os.environ.get("BRAINIB_SLOW_TESTS"), reason="slow: set BRAINIB_SLOW_TESTS")
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def command(*arguments):
    return subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=600)


def run(scans, table, out, settings=None, report=False, **options):
    """Simulate quietly; the linear model unless another is named. ``settings`` is a study file's content.

    Unless ``explain`` is given there are no explanations, and unless ``report`` is true no report, which take seconds.
    """
    options.setdefault("explain", False)
    if settings:
        options["study"] = out.with_suffix(".toml")
        options["study"].write_text(tomli_w.dumps(settings))
    if "model" not in (settings or {}):
        options.setdefault("model", "linear")
    with nullcontext() if report else patch("brainib.simulation.finish"):
        return brainib.simulate(scans, table, out, quiet=True, **options)


def outcome(folder):
    """All that a run produced, apart from how long it took."""
    results = json.loads((folder / "results.json").read_text())
    del results["seconds"]
    models = [folder / "model.safetensors", *folder.glob("folds/*")]
    return results, {path.name: path.read_bytes() for path in models}


def explained(folder):
    return load_explanations(folder / "explanations" / "sums.safetensors")


def edited(table, path, change):
    """Save a copy of a participants table after ``change`` has edited or replaced its data frame."""
    frame = pd.read_csv(table, dtype=str)
    changed = change(frame)
    (frame if changed is None else changed).to_csv(path, index=False)
    return path


def vector(reply):
    return np.frombuffer(reply.content[RECORD]["vector"], "<i8") / 2**30


def reasons(results):
    return dict(zip(results.exclusions.subject, results.exclusions.reason, strict=True))


def pooled_features(results, label, positive, covered=False):
    """Each site's features and labels, standardised by scikit-learn, for oracles that pool the data."""
    sites = {}
    for site in results.sites.index:
        store = brainib.Store(results.folder / "sites" / site)
        edges = store.connectivity().astype(np.float64)
        edges[:, np.isfinite(edges).sum(axis=0) < 5] = 0
        if covered:  # As the linear model trains on them.
            cover_gaps(edges, [int(subject.scans[0].digest, 16) for subject in store.manifest.subjects])
        labels = np.array([subject.covariates[label] == positive for subject in store.manifest.subjects])
        sites[site] = np.nan_to_num(StandardScaler().fit_transform(edges)), labels
    return sites


def model_and_batch(settings, regions=9, size=12, seed=0, dtype=torch.float32):
    """A model with random weights, one view of a synthetic batch, and its labels."""
    subjects = list(brainib.SyntheticCohort(sites=(size,), regions=regions, seed=seed).subjects())
    edges = np.stack([fisher_z(series) for _, _, series in subjects])
    model = build_model(settings, [regions])
    model.initialize(noise(seed))
    view = model.prepare(standardize(edges) if settings.standardize else edges, edges, regions, 0.2)
    view = tuple(part.to(dtype) if part.is_floating_point() else part for part in view)
    return model.to(dtype), [view], torch.tensor([patient for _, patient, _ in subjects], dtype=dtype)


def bare_cohort(positives, negatives):
    labels = np.arange(positives + negatives) < positives
    return Cohort(None, np.arange(len(labels)), labels, [], LabelCodes("label", frozenset(), frozenset()))


def gate_of(study, positives, negatives):
    """The gate of the site "here", beside "there", for a model of four values."""
    return ReleaseGate("here", study, describe_cohort(bare_cohort(positives, negatives), 5), 4, Roll(["here", "there"]))


def smallest_group(system):
    """Bound from below the subjects (columns) in any combination of the released sums (rows).

    A combination gives equal columns the same coefficient, so it holds all of them or none.
    """
    return min(np.unique(system[:, system.any(axis=0)], axis=1, return_counts=True)[1], default=np.inf)


def noise(seed=0):
    return torch.Generator().manual_seed(seed)
