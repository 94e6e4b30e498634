"""Random streams named by what they are for, so that none depends on the order of work."""

import hashlib
import json


def derive_seed(seed: int, *purpose: str | int) -> int:
    """Return the 63-bit seed of the stream that ``purpose`` names, such as (site, job, round)."""
    digest = hashlib.sha256(json.dumps([seed, *purpose]).encode()).digest()
    return int.from_bytes(digest[:8], "big") >> 1
