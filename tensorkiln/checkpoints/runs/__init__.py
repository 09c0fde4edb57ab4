"""Finding the checkpoints in a training run's folder, and choosing one."""
