"""The coordinator: rounds, checkpoints and results. Nothing here can open a scan."""

import brainib_core  # noqa: F401  (turns Flower's calls home off before Flower loads)
