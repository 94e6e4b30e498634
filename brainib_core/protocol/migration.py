"""Studies of format version 1. They keep their meaning and their hash, by which stored files name them."""

from typing import Any

from brainib_core.documents import with_defaults

_IMPLIED: dict[str, dict[str, Any]] = {
    "features": {"connectivity": "fisher-z", "regress": (), "harmonize": "site"},
    "selection": {"enabled": False, "strengths": (1.0, 4.0)},
}
_IMPLIED_FOR_BRAINIB = {"size_variance": 0.0, "modules": 0, "mask": True, "linear_readout": True}


def from_version_1(given: dict[str, Any]) -> dict[str, Any]:
    """Spell out the settings that version 1 did not have, and its defaults."""
    model = given.get("model", {})
    is_brainib = isinstance(model, dict) and model.get("name", "brainib") == "brainib"
    defaults: dict[str, dict[str, Any]] = {
        "model": _IMPLIED_FOR_BRAINIB | {"prior_variance": 2.0},
        "training": {"rounds": 40},
    }
    return with_defaults(given, _IMPLIED | (defaults if is_brainib else {}))


def as_version_1(written: dict[str, Any]) -> dict[str, Any]:
    """Leave them out again, unless they have been changed."""

    def changed(values: dict[str, Any], implied: dict[str, Any]) -> dict[str, Any]:
        plain = {name: tuple(value) if isinstance(value, list) else value for name, value in values.items()}
        return {name: value for name, value in values.items() if name not in implied or plain[name] != implied[name]}

    if written["model"]["name"] == "brainib":
        written["model"] = changed(written["model"], _IMPLIED_FOR_BRAINIB)
    return {name: own for name, own in written.items() if name not in _IMPLIED or changed(own, _IMPLIED[name])}
