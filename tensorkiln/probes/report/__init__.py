"""The tables and plots that describe a published dataset."""
