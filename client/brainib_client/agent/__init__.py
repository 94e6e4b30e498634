"""The resident Flower client of a deployed site."""
