"""What a reader of a probe dataset needs. Nothing here imports pydantic."""
