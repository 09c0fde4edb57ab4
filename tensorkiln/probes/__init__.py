"""Hidden-state snapshots of several video models, normalised into one checked dataset."""
