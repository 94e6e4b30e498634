"""Simulated sites in Flower's Ray actors, on a local cluster or an existing one."""
