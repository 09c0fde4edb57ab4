"""Chat templates with the ways of real ones, and what each must give, in plain Python."""

import json

import torch
import transformers

from tests.tiny import make_model, make_tokenizer

# It drops the thinking of turns before the last question, and gives the last turn an empty one.
REWRITING = """
{%- set seen = namespace(question=-1) %}
{%- for m in messages %}{% if m.role == 'user' %}{% set seen.question = loop.index0 %}
{%- endif %}{% endfor %}
{%- if tools %}{{ '<|im_start|>tools\\n' ~ (tools | tojson) ~ '<|im_end|>\\n' }}{% endif %}
{%- for m in messages %}
  {{- '<|im_start|>' ~ m.role ~ '\\n' }}
  {%- if m.role == 'assistant' %}
    {%- set parts = m.content.rpartition('</think>') %}
    {%- set thought = (m.reasoning_content or parts[0].replace('<think>', '')) | trim %}
    {%- if loop.index0 > seen.question and (thought or loop.last) %}
      {{- '<think>\\n' ~ thought ~ '\\n</think>\\n' }}
    {%- endif %}
    {{- parts[2] | trim }}
    {%- for call in m.tool_calls or [] %}
      {{- '<call>' ~ call.function.name ~ (call.function.arguments | tojson) ~ '</call>' }}
    {%- endfor %}
  {%- else %}{{ m.content }}{% endif %}
  {{- '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}
"""
VERBATIM = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
TOOLS = [{"type": "function", "function": {"name": "sky", "description": "The weather."}}]


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def call(**arguments):
    return {"type": "function", "function": {"name": "sky", "arguments": arguments}}


SYSTEM = said("system", "Answer in few words, and never make anything up.")
CHATS = {
    "short": [SYSTEM, said("user", "Hi"), said("assistant", "Hello.")],
    "quoted": [
        *(SYSTEM, said("user", "Hi"), said("assistant", "Hello.", reasoning_content="Greet.")),
        *(said("user", "You said Hello."), said("assistant", "Hello.", reasoning_content="Again")),
    ],
    "tools": [
        *(
            SYSTEM,
            said("user", "Rain in 北京?"),
            said("assistant", "", tool_calls=[call(at="北京")]),
        ),
        *(said("tool", "dry"), said("assistant", "No 🌞")),
    ],
}


def pieces(messages, tools=None, *, rewriting=True):
    """The text in pieces, each with whether the assistant wrote it."""
    last_question = max((n for n, one in enumerate(messages) if one["role"] == "user"), default=-1)
    if tools:
        yield f"<|im_start|>tools\n{json.dumps(tools)}<|im_end|>\n", False
    for number, message in enumerate(messages):
        own, text = message["role"] == "assistant", message["content"]
        yield f"<|im_start|>{message['role']}\n", False
        if own and rewriting:
            thought, _, text = text.rpartition("</think>")
            thought = message.get("reasoning_content") or thought.replace("<think>", "")
            if number > last_question and (thought.strip() or number == len(messages) - 1):
                block = f"<think>\n{thought.strip()}\n</think>\n"
                yield block, bool(thought.strip()) or message["content"].startswith(block)
            text = text.strip()
            for one in message.get("tool_calls", ()):
                arguments = json.dumps(one["function"]["arguments"], ensure_ascii=False)
                text += f"<call>sky{arguments}</call>"
        yield text + "<|im_end|>", own
        yield "\n", False


def expected_tokens(tokenizer, messages, tools=None, **how):
    """For a tokenizer that merges nothing: the ids, and the mask."""
    parts = [(tokenizer.encode(text), own) for text, own in pieces(messages, tools, **how)]
    return [id for ids, _ in parts for id in ids], [own for ids, own in parts for _ in ids]


def make_chat_model(folder, family="llama", template=REWRITING, **changes):
    make_model(folder, family, **changes)
    make_tokenizer(template).save_pretrained(folder)
    return folder


def write_chats(path, chats):
    rows = (one if isinstance(one, dict) else {"messages": one} for one in chats.values())
    lines = (json.dumps({"id": id, **row}) + "\n" for id, row in zip(chats, rows, strict=True))
    path.write_text("".join(lines))
    return path


def whole_model(folder, ids):
    """With none of our code."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        return model(torch.tensor([ids]), output_hidden_states=True)
