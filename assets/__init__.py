"""Asset and check definitions, one file per pipeline."""
