"""Explanations from sums over sites: asking for them, their statistics, and their files."""
