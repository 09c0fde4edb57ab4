#!/usr/bin/env bash
# Makes an environment in which SGLang's engine runs a Llama model on a CPU. It takes about 6 GB.
set -euo pipefail
folder=${1:?usage: make_environment.sh FOLDER}

install() {
  "$folder/bin/pip" install --quiet --no-compile --no-warn-conflicts "$@"
}

test -x "$folder/bin/pip" || "${PYTHON:-python3}" -m venv "$folder"
install torch==2.14.1 torchvision==0.29.1 transformers==5.19.0
# Without their dependencies, which include gigabytes of GPU kernels.
install --no-deps sglang==0.5.22 compressed-tensors==0.21.0 xgrammar==0.2.9 \
  apache-tvm-ffi==0.1.16 loguru
install aiohttp dill distro einops fastapi gguf ipython jsonschema msgspec openai==2.6.1 \
  openai-harmony==0.0.4 orjson partial-json-parser prometheus-client psutil pybase64 pydantic \
  python-multipart pyzmq requests scipy sentencepiece setproctitle tiktoken uvicorn uvloop \
  xxhash zstandard
