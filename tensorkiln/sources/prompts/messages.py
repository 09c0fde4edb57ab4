"""A conversation, however its dataset spells it, as the one JSON text that a row keeps.

That text is `{"tools": [...], "messages": [...]}`, in the form that chat templates read. It is
hashed for ids and keys, so its spelling can never change. A `ValueError` says what is wrong.
"""

import json
from typing import Any

from tensorkiln.core.files.records import Json
from tensorkiln.tables import as_text, limits

_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant")},
    **{role: role for role in ("tool", "function", "ipython")},
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "model", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function_response"), "tool"),
}
_ARGUMENTS = ("arguments", "parameters", "args", "input")  # OpenAI, Llama, LangChain, Anthropic
_FORM = '{"role": "user", "content": "..."}'


def conversation_text(messages: object, tools: object, system: object, *, typed: bool) -> str:
    """`typed` is for Parquet, whose structs give each object the keys of all others, as nulls."""
    try:
        turns = [
            _message(one, number)
            for number, one in enumerate(_list(messages, "conversation", typed), 1)
        ]
        offered = _list(tools, "tools column", typed) if tools else []
    except RecursionError:
        raise ValueError("the conversation is nested too deeply. Flatten it.") from None
    if not turns:
        raise ValueError("the conversation has no messages. Add one, or remove the row.")
    if not all(isinstance(tool, dict) for tool in offered):
        raise ValueError("a tool is not an object. Give each as its JSON schema.")
    if system:
        opening = {"role": "system", "content": as_text(system, "system column")}
        if turns[0]["role"] != "system":
            turns.insert(0, opening)
        elif turns[0]["content"] != system:
            raise ValueError("the system column and the system message differ. Keep one.")
    # Tools first, as templates render them: rows that sort together then begin alike.
    whole = ({"tools": offered} if offered else {}) | {"messages": turns}
    try:
        text = json.dumps(whole, ensure_ascii=False)
    except TypeError as error:
        raise ValueError(f"the conversation is not plain JSON ({error}). Use text.") from None
    if len(text) > limits.MAX_ROW_CHARACTERS:
        raise ValueError(
            f"the conversation has more than {limits.MAX_ROW_CHARACTERS:,} characters. Shorten it."
        )
    return as_text(text, "conversation")


def user_turn(prompt: object) -> list[Json]:
    return [{"role": "user", "content": as_text(prompt, "prompt")}]


def is_conversation(cell: object) -> bool:
    return isinstance(cell, list) and bool(cell) and isinstance(cell[0], dict | tuple)


def _list(cell: object, what: str, typed: bool) -> list[Any]:
    value = _decoded(cell, f"the {what}") if isinstance(cell, str) else _plain(cell, typed)
    if not isinstance(value, list):
        raise ValueError(f"the {what} is not a list. Write it as [{{...}}, ...].")
    return value


def _decoded(text: str, what: str) -> object:
    try:
        return json.loads(text)
    except ValueError:
        raise ValueError(f"{what} is a text that is not valid JSON. Write it as JSON.") from None


def _plain(value: object, typed: bool) -> object:
    """The JSON reader gives an object as a tuple of pairs, and Parquet a map as a list of them."""
    if isinstance(value, dict):
        return {
            key: _plain(one, typed) for key, one in value.items() if not typed or one is not None
        }
    is_map = typed and isinstance(value, list) and bool(value) and isinstance(value[0], tuple)
    if isinstance(value, list) and not is_map:
        return [_plain(one, typed) for one in value]
    if not isinstance(value, list | tuple):
        return value
    if len(fields := dict(value)) < len(value):
        raise ValueError("an object in the conversation has the same key twice. Keep one.")
    return _plain(fields, typed)


def _message(given: object, number: int) -> Json:
    where = f"message {number}"
    if not isinstance(given, dict):
        raise ValueError(f"{where} is not an object. Write it as {_FORM}.")
    rest = {key: value for key, value in given.items() if value is not None}
    named, content = rest.pop("role" if "role" in rest else "from", None), rest.pop("content", None)
    content = rest.pop("value", None) if content is None else content
    if named is None:
        raise ValueError(f"{where} has no role. Write it as {_FORM}.")
    if (role := _ROLES.get(name := str(named).strip().lower())) is None:
        raise ValueError(
            f"{where} has the role {str(named)[:40]!r}, so it is not known who wrote it. "
            "Use system, user, assistant or tool."
        )
    calls = rest.pop("tool_calls", None) or rest.pop("function_call", None)
    if name == "function_call" and not calls:
        calls, content = content, None
    if calls and isinstance(calls, str):
        calls = _decoded(calls, f"the tool call of {where}")
    if calls and role != "assistant":
        raise ValueError(f"{where} has tool calls, and its role is {role}. Make it assistant.")
    if content is None and not calls:
        raise ValueError(f"{where} has no content. Write it as {_FORM}.")
    message: Json = {"role": role, "content": _content(content, where)}
    if calls:
        listed = calls if isinstance(calls, list) else [calls]
        message["tool_calls"] = [_tool_call(call, where) for call in listed]
    return message | dict(sorted(rest.items()))


def _content(content: object, where: str) -> str:
    """Parts are joined, since many templates pass over a list in silence."""
    if not isinstance(content, list):
        return "" if content is None else as_text(content, f"content of {where}")
    if not all(isinstance(part, dict) and part.get("type", "text") == "text" for part in content):
        raise ValueError(f"{where} has a part that is not text. Remove that part, or the row.")
    return "".join(as_text(part.get("text"), f"text of a part of {where}") for part in content)


def _tool_call(call: object, where: str) -> Json:
    outer = call if isinstance(call, dict) and "function" in call else {"function": call}
    function = outer["function"]
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise ValueError(
            f"a tool call of {where} has no name. "
            'Write it as {"function": {"name": "...", "arguments": {...}}}.'
        )
    keys = [key for key in _ARGUMENTS if function.get(key) is not None]
    if len(keys) > 1:
        raise ValueError(f"a tool call of {where} has {' and '.join(keys)}. Keep one.")
    arguments = function[keys[0]] if keys else {}
    function = {key: value for key, value in function.items() if key not in _ARGUMENTS[1:]}
    return {"type": "function", **outer, "function": function | {"arguments": arguments}}
