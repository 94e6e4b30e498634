"""A site in a study with differential privacy."""
