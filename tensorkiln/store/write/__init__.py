"""The steps of an update: plan, build, check, publish."""
