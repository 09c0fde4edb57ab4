"""How each trainer's shards become whole tensors. Only `tensors` imports torch."""
