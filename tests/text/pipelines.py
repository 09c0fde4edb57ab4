"""diffusers' pipelines with tiny random text encoders, and what each makes of a prompt."""

import inspect

import diffusers
import torch
import transformers
from tokenizers import processors

from tests.tiny import FAMILIES, make_tokenizer

_DECODER, _T5 = FAMILIES["qwen3"][2], FAMILIES["t5"][2]
_START, _END = 257, 258


def _framing_tokenizer(frame, **options):
    tokenizer = make_tokenizer(None)
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single=frame, special_tokens=[("start", _START), ("end", _END)]
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer.backend_tokenizer, pad_token="<pad>", **options
    )


def _qwen3(layers):
    config = transformers.Qwen3Config(**_DECODER | {"num_hidden_layers": layers})
    return {"text_encoder": transformers.Qwen3ForCausalLM(config), "tokenizer": make_tokenizer()}


def _qwen_vl():
    rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [1, 1, 2]}
    config = transformers.Qwen2_5_VLConfig(
        text_config=_DECODER | {"rope_parameters": rope},
        vision_config={"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
        | {"out_hidden_size": 32},
    )
    model = transformers.Qwen2_5_VLForConditionalGeneration(config)
    return {"text_encoder": model, "tokenizer": make_tokenizer()}


def _clip(suffix="", kind="CLIPTextModel"):
    sizes = FAMILIES["bert"][2] | {"bos_token_id": _START, "eos_token_id": _END}
    sizes["projection_dim"] = 24
    return {
        f"text_encoder{suffix}": getattr(transformers, kind)(transformers.CLIPTextConfig(**sizes)),
        f"tokenizer{suffix}": _framing_tokenizer("start $A end", model_max_length=77),
    }


def _t5(suffix, family="T5", **changes):
    config = getattr(transformers, f"{family}Config")(**_T5 | changes)
    return {
        f"text_encoder{suffix}": getattr(transformers, f"{family}EncoderModel")(config),
        f"tokenizer{suffix}": _framing_tokenizer("$A end"),
    }


def _sd3():
    first, second = (_clip(suffix, "CLIPTextModelWithProjection") for suffix in ("", "_2"))
    return first | second | _t5("_3", d_model=80)  # wider than both CLIP encoders


PARTS = {
    "StableDiffusionPipeline": _clip,
    "StableDiffusionXLPipeline": lambda: _clip() | _clip("_2", "CLIPTextModelWithProjection"),
    "ZImagePipeline": lambda: _qwen3(4),
    "QwenImagePipeline": _qwen_vl,
    "Flux2KleinPipeline": lambda: _qwen3(28),
    "FluxPipeline": lambda: _clip() | _t5("_2"),
    "StableDiffusion3Pipeline": _sd3,
    "WanPipeline": lambda: _t5("", "UMT5"),
}


def make_pipeline(name, folder):
    """Saved by diffusers itself, with nothing but the text side."""
    torch.manual_seed(0)
    parts = PARTS[name]()
    for part in parts.values():
        if isinstance(part, torch.nn.Module):
            part.eval().requires_grad_(False)
    kind = getattr(diffusers, name)
    needed = inspect.signature(kind).parameters.values()
    absent = {one.name: None for one in needed if one.default is one.empty}
    pipeline = kind(**absent | parts)
    pipeline.save_pretrained(folder)
    return pipeline


def encode_prompt(pipeline, recipe, text):
    """With the length that a call of the pipeline passes, which is not always encode_prompt's."""
    length = inspect.signature(pipeline.__call__).parameters["max_sequence_length"].default
    options = {"max_sequence_length": length, "device": torch.device("cpu")}
    if recipe == "sd3-t5":
        both = pipeline.encode_prompt(
            text, None, None, do_classifier_free_guidance=False, **options
        )
        return both[0][0, pipeline.tokenizer_max_length :]  # after the CLIP encoders' tokens
    return pipeline.encode_prompt(text, **options)[recipe == "flux-clip"][0]
