"""Snapshots become a dataset: plan, build, check, publish."""
