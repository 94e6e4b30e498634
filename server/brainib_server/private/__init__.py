"""The coordinator's side of a study with differential privacy. All that it does is computed from noisy sums."""
