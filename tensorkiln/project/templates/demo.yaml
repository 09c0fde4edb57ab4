# The tensorkiln demo. Paths are relative to this file, and keys mirror the commands' flags.
format: 1

# Drop a picture and a .txt of the same name into photos/. The pipeline is tiny and random.
training_sets:
  photos:
    pipeline: models/random-flux
    data: [photos/]
    out: sets/photos
    resolution: 64

# Drop a JSONL, CSV, TSV or Parquet file into prompts/ while `tensorkiln ui` runs.
embeddings:
  prompts:
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    prompts: [prompts/]
    out: caches/prompts
    shard_size: 8  # small, to show several partitions
  # Its model is the newest release of the entry at the end of this file.
  digits:
    model: {release: release}
    rebuild: auto
    prompts: [digits.txt]
    out: caches/digits

# Drop images or videos into media/. The model is tiny and random: its embeds mean nothing.
media:
  media:
    model: models/random-ming
    media: [media/]
    out: caches/media
    shard_size: 3

# These snapshots are synthetic: random walks, not the hidden states of any model.
probes:
  probes:
    self_root: synthetic_snapshots/self
    causal_root: synthetic_snapshots/causal
    hy_root: synthetic_snapshots/hy
    output_root: synthetic_probes

# A tiny model, trained just now to reverse four digits. Each new epoch becomes a release.
checkpoints:
  release:
    ckpt_path: runs/reverse_digits
    out_dir: releases

compute:
  processes: auto  # one per GPU; 1 on a CPU
