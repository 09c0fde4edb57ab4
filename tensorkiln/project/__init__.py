"""A project folder: its file, its Dagster instance, and what `init` puts in it."""
