"""Conversations as data sets spell them: OpenAI's and ShareGPT's messages, text parts and tool calls."""

import ast
import json
from typing import Any

from matrix.config.data.table import BadRow
from runners.declared.prompts import PICTURE_MARK, Message

_ROLES = {
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model", "ai", "function_call"), "assistant"),
    "observation": "tool",
}
_OWN_KEYS = ("role", "from", "content", "value", "function_call", "loss_weight")
_MEDIA = ("video", "audio", "file")


def is_conversation(value: Any) -> bool:
    return bool(isinstance(value, list) and value and all(map(_is_message, value)))


def _is_message(value: Any) -> bool:
    names = _lowered(value).keys() if isinstance(value, dict) else set()
    return bool(names & {"role", "from"} and names & {"content", "value", "tool_calls", "function_call"})


def _lowered(fields: dict[Any, Any]) -> dict[str, Any]:
    return {str(name).strip().lower(): value for name, value in fields.items()}


def as_messages(conversation: list[dict[str, Any]]) -> tuple[Message, ...]:
    return tuple(_message(_lowered(message)) for message in conversation)


def _message(fields: dict[str, Any]) -> Message:
    fields = {name: value for name, value in fields.items() if value is not None and value != []}
    role = as_text(fields.get("role", fields.get("from"))).strip().lower()
    if not role:
        raise BadRow("a message has no role.")
    extra = {name: value for name, value in fields.items() if name not in _OWN_KEYS}
    if "loss_weight" in fields:  # LLaMA-Factory's name for OpenAI's `weight`
        extra["weight"] = fields["loss_weight"]
    content = fields.get("content", fields.get("value"))
    calls = extra.pop("tool_calls", None)
    if not calls and fields.get("function_call"):
        calls = [fields["function_call"]]
    if role == "function_call" and isinstance(from_text(content), dict | list):
        calls = content
        content = None
    if isinstance(content, list):
        # LLaMA-Factory keeps these among the parts.
        if reasoning := _parts(content, "reasoning"):
            extra["reasoning_content"] = "".join(map(as_text, reasoning))
        calls = calls or _parts(content, "tool_call")
        content = [part for part in content if _kind(part) not in ("reasoning", "tool_call")]
    if calls:
        extra["tool_calls"] = _tool_calls(calls)
    return Message(role=_ROLES.get(role, role), content=as_text(content), extra=extra)


def _tool_calls(calls: Any) -> list[dict[str, Any]]:
    calls = from_text(calls)
    calls = list(map(from_text, calls if isinstance(calls, list) else [calls]))
    if not all(isinstance(call, dict) for call in calls):
        raise BadRow("tool_calls is not a list of calls.")
    calls = list(map(as_function, calls))
    for call in calls:
        call["function"].setdefault("arguments", {})
    return calls


def as_function(described: dict[str, Any]) -> dict[str, Any]:
    """A call or a schema in the form that chat templates take."""
    if isinstance(described.get("function"), dict):
        return described
    return {"type": "function", "function": described}


def from_text(value: Any) -> Any:
    """A list that a table holds as text: JSON, or Python's form of it as pandas writes."""
    for parse in (json.loads, ast.literal_eval) if isinstance(value, str) else ():
        try:
            return parse(value.strip())
        except (ValueError, SyntaxError, RecursionError, MemoryError, TypeError):
            continue
    return value


def as_text(value: Any) -> str:
    if isinstance(value, list):
        return "".join(map(_text_part, value))
    if isinstance(value, dict | bytes):
        raise BadRow(f"it has {'a mapping' if isinstance(value, dict) else 'bytes'} where text belongs.")
    return "" if value is None else str(value)


def _kind(part: Any) -> str:
    return str(part.get("type", "")) if isinstance(part, dict) else ""


def is_picture_part(part: Any) -> bool:
    return _kind(part) in ("image", "image_url", "input_image")


def _parts(content: list[Any], kind: str) -> list[Any]:
    return [part.get("value", part.get("text")) for part in content if _kind(part) == kind]


def _text_part(part: Any) -> str:
    if isinstance(part, dict) and isinstance(part.get("text"), str):
        return part["text"]
    if _kind(part) == "text" and isinstance(part.get("value"), str):
        return part["value"]
    if is_picture_part(part):
        return PICTURE_MARK
    media = next((kind for kind in _MEDIA if kind in _kind(part)), None)
    found = f"a part of type {media}" if media else "a list"
    raise BadRow(f"it has {found} where text belongs. Only text and pictures are tested.")
