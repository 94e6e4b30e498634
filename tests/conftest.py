import os
from pathlib import Path

import pytest
from hypothesis import settings

import brainib

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def real_data():
    if not (folder := os.environ.get("BRAINIB_TEST_DATA")):
        pytest.skip("needs real data: set BRAINIB_TEST_DATA (see docs/development.md)")
    return Path(folder)


@pytest.fixture(scope="session")
def cohort(tmp_path_factory):
    """The scans folder and table of a small synthetic cohort. Tests must not change it."""
    generated = brainib.SyntheticCohort(sites=(24, 20, 16), regions=13, effect=0.6)
    return generated.write(tmp_path_factory.mktemp("cohort"))


@pytest.fixture(scope="session")
def clean(cohort, tmp_path_factory):
    """The linear model's run on that cohort."""
    return brainib.simulate(*cohort, tmp_path_factory.mktemp("clean"), model="linear", quiet=True)
