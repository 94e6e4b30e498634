"""Differential privacy for each subject: how much noise a study needs, and figures from noisy counts."""
