format: 1
embeddings:
  train:
    model: model
    prompts: [prompts.jsonl]
    out: cache
    shard_size: 2
    compute_dtype: float32
sensors: {quiet_seconds: 0, interval_seconds: 1}
