"""A model's weight files: finding, judging and reading them."""
