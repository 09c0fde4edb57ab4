import json
from pathlib import Path

import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from tensorkiln import save_witness

FIXTURES = Path(__file__).parents[2] / "fixtures" / "trainers"
IDS = torch.randint(31, (2, 12), generator=torch.Generator().manual_seed(0))


@torch.no_grad()
def error_of_release():
    """Against the live model, as a share of its largest logit."""
    live = load_file("expected.safetensors")
    logits = AutoModelForCausalLM.from_pretrained("out")(live["ids"]).logits
    return (logits - live["logits"]).abs().max() / live["logits"].abs().max()


def add_witness(folder):
    live = load_file("expected.safetensors")
    save_witness(folder, lambda input_ids: live["logits"], input_ids=live["ids"])


def edit_json(path, **changes):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | changes))


def logits_check(outcome):
    return next(check for check in outcome.json["checks"] if check["name"] == "logits")
