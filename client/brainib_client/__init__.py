"""A hospital: reading its scans, its local store, and the gate that every reply passes."""

import brainib_core  # noqa: F401  (turns Flower's calls home off before Flower loads)
