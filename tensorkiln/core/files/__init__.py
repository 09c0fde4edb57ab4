"""Finding, naming, locking and safely writing files."""
