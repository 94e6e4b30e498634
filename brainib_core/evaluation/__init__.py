"""Metrics from counts and histograms, so that no score has to leave a site."""
