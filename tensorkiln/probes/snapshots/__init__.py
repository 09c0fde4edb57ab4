"""Finding and reading the files that recorders write."""
