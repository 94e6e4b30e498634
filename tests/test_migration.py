"""What version 0.4 stored still opens, and means the same."""

import json
import tomllib

from brainib.configuration import study_toml
from brainib_core.models.registry import state_size
from brainib_core.protocol.study import Study

STORED = {
    "version": 1,
    "seed": 0,
    "evaluate": "loso",
    "min_group": 5,
    "graphs": {"density": 0.2, "min_volumes": 30, "max_missing_regions": 0.25},
    "model": {
        "name": "brainib",
        "standardize": True,
        "layers": 1,
        "hidden": 8,
        "generator_hidden": 4,
        "temperature": 1.0,
        "pooling": "second-order",
        "pooled": 4,
        "dropout": 0.3,
        "beta": 0.001,
        "prior_variance": 2.0,
        "graph_decay": 20.0,
        "graph_weight": 8.0,
    },
    "training": {
        "strategy": "fedadam",
        "rounds": 40,
        "local_epochs": 0,
        "batch_size": 64,
        "learning_rate": 0.01,
        "server_learning_rate": 0.03,
        "schedule": "cosine",
        "adaptivity": "tensor",
        "proximal": 0.0,
    },
    "protocol": {"fraction_bits": 30, "chunk_megabytes": 16.0},
    "explain": {"enabled": True, "splits": 2, "perturbed_regions": []},
    "label": {"positive": "a", "negative": "b"},
    "views": [{"name": "v", "regions": 9, "atlas": None}],
}


def test_a_study_of_format_1_keeps_its_hash_and_its_model():
    study = Study.model_validate_json(json.dumps(STORED))
    assert study.digest() == "44e37c796502db3652fdb25a4be1589820c519167b9e6fb5a5b917b689c4b5c2"
    assert (study.features.connectivity, study.selection.enabled) == ("fisher-z", False)
    assert state_size(study.model, study.regions, study.extras) == 391
    assert Study.model_validate(tomllib.loads(study_toml(study))) == study


def test_a_setting_that_format_1_lacked_is_kept_when_it_is_given():
    study = Study.model_validate(STORED | {"selection": {"enabled": True}, "model": STORED["model"] | {"modules": 2}})
    assert Study.model_validate_json(study.model_dump_json()) == study != Study.model_validate(STORED)
