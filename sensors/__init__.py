"""Sensors that turn new and changed sources into partitions and runs."""
