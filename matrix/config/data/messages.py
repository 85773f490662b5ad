"""Conversations as data sets spell them: OpenAI's and ShareGPT's messages, text parts and tool calls."""

import json
from contextlib import suppress
from typing import Any

from runners.prompts import Message

_ROLES = {
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model", "ai", "function_call"), "assistant"),
    "observation": "tool",
}
# What chat templates read beside the role and the content.
_EXTRA = ("tool_calls", "tool_call_id", "name", "reasoning_content", "thinking")


class BadRow(Exception):
    """The message names the cause. The reader adds the place."""


def is_conversation(value: Any) -> bool:
    return bool(isinstance(value, list) and value and all(map(_is_message, value)))


def _is_message(value: Any) -> bool:
    names = _lowered(value).keys() if isinstance(value, dict) else set()
    return bool(names & {"role", "from"} and names & {"content", "value", "tool_calls", "function_call"})


def _lowered(fields: dict[Any, Any]) -> dict[str, Any]:
    return {str(name).strip().lower(): value for name, value in fields.items()}


def as_messages(conversation: list[dict[str, Any]]) -> tuple[Message, ...]:
    return tuple(_message(without_nulls(_lowered(each))) for each in conversation)


def _message(fields: dict[str, Any]) -> Message:
    if not (role := as_text(fields.get("role", fields.get("from"))).strip().lower()):
        raise BadRow("a message has no role.")
    extra = {name: fields[name] for name in _EXTRA if fields.get(name)}
    if fields.get("weight") == 0:
        extra["weight"] = 0
    if calls := extra.get("tool_calls") or ([fields["function_call"]] if "function_call" in fields else None):
        extra["tool_calls"] = _tool_calls(_from_json(calls))
    content = as_text(fields.get("content", fields.get("value")))
    return Message(role=_ROLES.get(role, role), content=content, extra=extra)


def _tool_calls(calls: Any) -> list[dict[str, Any]]:
    """OpenAI stores a call's arguments as JSON text, and chat templates want them as a mapping."""
    if not isinstance(calls, list) or not all(isinstance(call, dict) for call in calls):
        raise BadRow("tool_calls is not a list of calls.")
    parsed = []
    for call in calls:
        call = call if isinstance(call.get("function"), dict) else {"type": "function", "function": call}
        arguments = _from_json(call["function"].get("arguments", {}))
        parsed.append(call | {"function": call["function"] | {"arguments": without_nulls(arguments)}})
    return parsed


def _from_json(value: Any) -> Any:
    with suppress(ValueError, TypeError, RecursionError):
        return json.loads(value)
    return value


def as_text(value: Any) -> str:
    if isinstance(value, list):
        return "".join(map(_text_part, value))
    if isinstance(value, dict | bytes):
        raise BadRow(f"{str(value)[:60]} is not text.")
    return "" if value is None else str(value)


def _text_part(part: Any) -> str:
    if isinstance(part, dict) and isinstance(part.get("text"), str):
        return part["text"]
    kind = part.get("type") if isinstance(part, dict) else None
    raise BadRow(
        f"it has {f'a part of type {kind}' if kind else 'a list'} where text belongs. Only text is tested."
    )


def without_nulls(value: Any) -> Any:
    """Parquet gives each message every key that any message has."""
    if isinstance(value, dict):
        return {name: without_nulls(each) for name, each in value.items() if each is not None}
    return [without_nulls(each) for each in value] if isinstance(value, list) else value
