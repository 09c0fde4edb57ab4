"""A stand-in for SGLang's engine: a Llama in numpy, with the real one's ways of losing rows.

STAND_IN_FAULT names a fault, which begins after STAND_IN_AFTER requests. Each start leaves its
arguments and environment in the folder STAND_IN_RECORDS.
"""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

__version__ = "0+stand-in"
CHUNK_TOKENS = 16


class Engine:
    def __init__(self, **arguments):
        self.arguments = arguments
        self.fault = os.environ.get("STAND_IN_FAULT")
        scheduler = subprocess.Popen(["sleep", "600"])
        self.record = {
            "arguments": arguments,
            "environment": dict(os.environ),
            "processes": [os.getpid(), scheduler.pid],
            "requests": [],
        }
        self.write_record()
        if self.fault == "no start":
            print("Scheduler hit an exception: no kernels", file=sys.stderr, flush=True)
            os.kill(os.getpid(), signal.SIGKILL)
        folder = Path(arguments["model_path"])
        self.config = json.loads((folder / "config.json").read_text())
        self.weights = load_file(folder / "model.safetensors")

    def write_record(self):
        path = Path(os.environ["STAND_IN_RECORDS"], f"{os.getpid()}.json")
        path.with_suffix(".tmp").write_text(json.dumps(self.record))
        path.with_suffix(".tmp").replace(path)

    def generate(self, *, input_ids, sampling_params, return_hidden_states):
        assert all(input_ids), "the engine refuses a prompt with no tokens"
        assert return_hidden_states
        assert self.arguments["enable_return_hidden_states"]
        self.record["requests"].append([len(ids) for ids in input_ids])
        self.write_record()
        begun = len(self.record["requests"]) > int(os.environ.get("STAND_IN_AFTER", 0))
        fault = self.fault if begun else None
        if fault == "raises":
            raise ValueError("The input is longer than the model's context length")
        if fault == "dies":
            os.kill(os.getpid(), signal.SIGKILL)
        if fault == "hangs":
            time.sleep(600)
        results = []
        for ids in input_ids[: -1 if fault == "lost prompt" else None]:
            states = self.forward([ids[0] + (fault == "wrong context"), *ids[1:]])
            if fault == "cached prefix" or not self.arguments.get("disable_radix_cache"):
                states = states[-1:]
            if fault == "last chunk" or self.arguments.get("chunked_prefill_size") != -1:
                states = states[-CHUNK_TOKENS:]
            if fault == "narrow":
                states = states[:, 1:]
            nothing = fault == "no rows" or not sampling_params["max_new_tokens"]
            results.append({"meta_info": {"hidden_states": [] if nothing else [states.tolist()]}})
        return results

    def forward(self, ids):
        size = self.config["head_dim"]
        rates = self.config["rope_parameters"]["rope_theta"] ** -(np.arange(0, size, 2) / size)
        angles = np.tile(np.outer(np.arange(len(ids)), rates), 2)
        future = np.triu(np.full((len(ids), len(ids)), -np.inf), 1)

        def weight(name):
            return self.weights[f"model.{name}.weight"]

        def norm(x, name):
            mean_square = (x * x).mean(-1, keepdims=True)
            return x / np.sqrt(mean_square + self.config["rms_norm_eps"]) * weight(name)

        def heads(x, name):
            split = (x @ weight(name).T).reshape(len(ids), -1, size).swapaxes(0, 1)
            return split.repeat(self.config["num_attention_heads"] // len(split), axis=0)

        def rotate(x):
            first, second = np.split(x, 2, axis=-1)
            return x * np.cos(angles) + np.concatenate([-second, first], -1) * np.sin(angles)

        states = weight("embed_tokens")[ids]
        for layer in (f"layers.{n}" for n in range(self.config["num_hidden_layers"])):
            x = norm(states, f"{layer}.input_layernorm")
            q, k, v = (heads(x, f"{layer}.self_attn.{part}_proj") for part in "qkv")
            scores = np.exp(rotate(q) @ rotate(k).swapaxes(1, 2) / size**0.5 + future)
            mixed = (scores / scores.sum(-1, keepdims=True) @ v).swapaxes(0, 1)
            states = states + mixed.reshape(len(ids), -1) @ weight(f"{layer}.self_attn.o_proj").T
            x = norm(states, f"{layer}.post_attention_layernorm")
            gate, up = (x @ weight(f"{layer}.mlp.{part}_proj").T for part in ("gate", "up"))
            states = states + gate / (1 + np.exp(-gate)) * up @ weight(f"{layer}.mlp.down_proj").T
        return norm(states, "norm")
