# A tensorkiln project. Paths are relative to this file, and keys mirror the commands' flags.
format: 1

# Prompt embedding caches. `tensorkiln embed --help` explains every key.
embeddings:
  train:
    model: HuggingFaceTB/SmolLM2-135M-Instruct  # a hub name or a folder
    prompts: [prompts/]                         # files, folders or globs
    out: caches/train
    # revision: main      # default: the commit first seen
    # shard_size: 500
    # rebuild: auto       # accept another model unasked, as with model: {release: NAME}
    # max_removed: auto   # stop rather than drop more ids: a quarter, and at least 1,000

# Image and video embedding caches. `tensorkiln embed-media --help` explains every key.
# media:
#   photos:
#     model: models/dino   # an image encoder: a hub name or a folder
#     media: [photos/]     # files, folders, globs, archives or lists
#     out: caches/photos

# VAE latents, in buckets. `tensorkiln embed-latents --help` explains every key.
# latents:
#   latents:
#     model: models/flux   # a diffusers pipeline or a VAE: a hub name or a folder
#     media: [photos/]
#     out: caches/latents
#     resolution: 1024

# Training sets: every cache that a pipeline needs, joined. See `tensorkiln prepare --help`.
# training_sets:
#   mine:
#     pipeline: models/flux
#     data: [photos/]
#     out: sets/mine
#     resolution: 1024

# Probe datasets, from any of these folders. `tensorkiln probe --help` explains every key.
# probes:
#   probes:
#     recorded: [snapshots/mine]  # what a tensorkiln.Recorder wrote
#     self_root: snapshots/self
#     causal_root: snapshots/causal
#     hy_root: snapshots/hy
#     output_root: probes
#     max_prompts: all  # the prompts that every family has

# Hugging Face releases of a training run. `tensorkiln convert --help` explains the other keys.
# checkpoints:
#   release:
#     ckpt_path: runs/hrm
#     out_dir: releases           # gets a folder for each epoch
#     epochs: all                 # or latest, or a list such as [10, 20]
#     # hf_config: configs/llama  # the model's folder, where the run holds no config

compute:
  processes: auto  # one per GPU; 1 on a CPU
  # devices: [0, 1]
  # restarts: 0

sensors:
  quiet_seconds: 10  # how long files must stay unchanged before they are read
