"""The prompt that a row's fields make: as in TRL, or else as in LLaMA-Factory."""

import os
from collections.abc import Collection, Sequence
from typing import Any

from matrix.config.data.messages import as_function, as_messages, as_text, from_text, is_conversation
from matrix.config.data.table import BadRow
from matrix.config.data.token_rows import TOKEN_COLUMNS, as_tokens, is_whole
from runners.declared.prompts import Chat, Completion, Message, Prompt

CHATS = ("messages", "conversations", "conversation", "chosen_messages")
_ENCODED = (*TOKEN_COLUMNS, *CHATS, "tools", "history", "chat_template_kwargs")  # CSV holds these as text


def joins_texts(names: Collection[str | None]) -> bool:
    """Whether these are TRL's columns, whose texts it joins with no chat template."""
    return "prompt" in names and ("completion" in names or "chosen" in names)


class Fields:
    """One row's values, by their columns' plain names."""

    def __init__(self, values: dict[str, Any], used: dict[str, None]) -> None:
        self.values = values
        self._used = used
        self.filled = {name: value for name, value in values.items() if not _is_empty(value)}

    def first(self, names: Sequence[str]) -> str | None:
        return next((name for name in names if name in self.filled), None)

    def take(self, name: str | None) -> Any:
        """A column's value, decoded if a table holds it as text. The column then counts as read."""
        if name is None or name not in self.filled:
            return None
        self._used[name] = None
        value = self.filled[name]
        openings = ("[{", "{") if name in ("chosen", "rejected") else "[{"
        if not isinstance(value, str) or not (name in _ENCODED or value.lstrip().startswith(openings)):
            return value
        decoded = from_text(value)
        if isinstance(decoded, str) and decoded.startswith("[{'"):
            raise BadRow(f"{name} is a list as numpy prints it, which loses its commas. Save it as JSON.")
        if name in _ENCODED:
            return None if decoded == [] else decoded
        return decoded if _has_messages(decoded) else value


def read_bare(row: Any) -> Prompt | None:
    """The prompt of a row that has no columns: a conversation, token ids or a text."""
    if is_conversation(row):
        return _chat(Fields({}, {}), as_messages(row))
    return as_tokens(row) if isinstance(row, list) else _text(row)


def read_fields(fields: Fields, main: str | None, answer: str | None, context: str | None) -> Prompt | None:
    asked = fields.take(main)
    if main == "input_ids" or (isinstance(asked, list) and is_whole(asked[0])):
        return None if asked is None else as_tokens(asked, fields.take)
    if main in CHATS and asked is not None:
        if not is_conversation(asked):
            raise BadRow(f'{main} is not a list of messages such as {{"role": "user", "content": "text"}}.')
        messages = as_messages(asked)
        if answer and messages[-1].role != "assistant":
            return _chat(fields, messages, _turns(fields.take(answer), "assistant"))
        return _chat(fields, messages)
    answered = fields.take(answer)
    if asked is None:
        return _with_prompt_inside(fields, answered, fields.take("rejected") if answer == "chosen" else None)
    if _has_messages(asked):
        return _chat(fields, _turns(asked, "user"), _turns(answered, "assistant"))
    if _has_messages(answered):
        question = _turns(asked, "user")
        ending = _turns(answered, "assistant")
        if question[0] in ending:  # a chosen answer often repeats its prompt
            return _with_prompt_inside(fields, answered, fields.take("rejected"))
        return _chat(fields, question, ending)
    if joins_texts([main, answer]):
        completion = fields.values[str(answer)] if answered is None else answered
        return Completion(prompt=as_text(asked), completion=as_text(completion))
    if context:
        asked = f"{as_text(asked)}\n{as_text(fields.take(context))}"
    if answered is None:
        return _text(asked)
    # TRL has no reading of these columns. LLaMA-Factory makes a chat of them, and labels its answers.
    chat = _chat(fields, _turns(asked, "user") + _turns(answered, "assistant"))
    return chat.but(assistant_only=True) if chat else None


def _with_prompt_inside(fields: Fields, chosen: Any, rejected: Any) -> Prompt | None:
    """A preference row with no prompt column. As in TRL, the prompt is what both answers start with."""
    if _has_messages(chosen):
        messages = _turns(chosen, "assistant")
        others = _turns(rejected, "assistant") if _has_messages(rejected) else messages
        shared = 0
        while shared < min(len(messages), len(others)) - 1 and messages[shared] == others[shared]:
            shared += 1
        return _chat(fields, messages[:shared], messages[shared:])
    if not (isinstance(chosen, str) and isinstance(rejected, str)):
        return _text(chosen)
    prompt = os.path.commonprefix([chosen, rejected]).removesuffix(" ")  # noqa: RUF071 (these are no paths)
    return Completion(prompt=prompt, completion=chosen[len(prompt) :])


def _chat(
    fields: Fields, messages: tuple[Message, ...], completion: tuple[Message, ...] | None = None
) -> Chat | None:
    """A chat with the row's history, system prompt and tools. `messages` are any completion's prompt."""
    messages = _history(fields.take("history")) + messages
    if not messages or messages[0].role != "system":
        messages = _turns(fields.take(fields.first(("system", "system_prompt"))), "system") + messages
    num_asked = 0 if completion is None else len(messages)
    messages += completion or ()
    if not any(message.content.strip() or message.extra.get("tool_calls") for message in messages):
        return None
    options = fields.take("chat_template_kwargs") or {}
    if not isinstance(options, dict):
        raise BadRow("chat_template_kwargs is not a mapping.")
    return Chat(
        messages=messages,
        tools=_tools(fields),
        template_options=options,
        num_asked=num_asked,
        assistant_only=any("weight" in message.extra for message in messages),
    )


def _tools(fields: Fields) -> list[dict[str, Any]]:
    tools = fields.take("tools") or []
    tools = [from_text(tool) for tool in tools] if isinstance(tools, list) else [tools]
    if not all(isinstance(tool, dict) for tool in tools):
        raise BadRow("tools is not a list of JSON schemas.")
    # ShareGPT lists bare functions.
    return list(map(as_function, tools)) if "conversations" in fields.filled else tools


def _text(value: Any) -> str | None:
    text = as_text(value)
    return text if text.strip() else None


def _has_messages(value: Any) -> bool:
    return is_conversation(value) or is_conversation([value])


def _turns(value: Any, role: str) -> tuple[Message, ...]:
    value = [value] if is_conversation([value]) else value
    if is_conversation(value):
        return as_messages(value)
    return () if value is None else (Message(role=role, content=as_text(value)),)


def _history(pairs: Any) -> tuple[Message, ...]:
    if is_conversation(pairs) or not pairs:
        return _turns(pairs or None, "user")
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise BadRow("history is not a list of pairs of a question and its answer.")
    return tuple(
        turn for asked, said in pairs for turn in (*_turns(asked, "user"), *_turns(said, "assistant"))
    )


def _is_empty(value: Any) -> bool:
    # pandas writes an empty cell as NaN, which equals nothing.
    return value is None or value != value or value == [] or (isinstance(value, str) and not value.strip())
