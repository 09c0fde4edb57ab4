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
    # max_removed: auto   # stop rather than drop more ids: a quarter, and at least 1,000

# Image and video embedding caches. `tensorkiln embed-media --help` explains every key.
# media:
#   photos:
#     model: models/ming   # a Ming-Omni checkpoint: a hub name or a folder
#     media: [photos/]     # files, folders, globs or tables
#     out: caches/photos
#     max_pixels: 1048576

# Probe datasets, from any of the three roots. `tensorkiln probe --help` explains every key.
# probes:
#   probes:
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
#     # hf_config: configs/llama  # for DCP folders whose keys are Hugging Face names

compute:
  processes: auto  # one per GPU; 1 on a CPU
  # devices: [0, 1]
  # restarts: 0

sensors:
  quiet_seconds: 10  # how long files must stay unchanged before they are read
