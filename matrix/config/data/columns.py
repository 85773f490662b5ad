"""Which columns of a row hold its text, and the prompt that they make."""

import ast
import json
import re
from collections.abc import Iterable, Sequence
from typing import Any

from matrix.config.data.messages import BadRow, as_messages, as_text, is_conversation, without_nulls
from runners.prompts import Message, Prompt, Tokens, ToolChat

# In each, the first that a row has is read.
_CHATS = ("messages", "conversations", "conversation")
_QUESTIONS = ("prompt", "instruction", "question", "query", "problem", "input")
_ANSWERS = ("completion", "output", "response", "answer", "chosen", "target", "solution")
_TEXTS = ("text", "content")
_CONTEXTS = ("input", "context")
_TOKEN_COLUMNS = ("input_ids", "labels", "attention_mask")
_LISTS = (*_TOKEN_COLUMNS, *_CHATS, "tools", "history")
_STARTS = ("input_ids", *_CHATS, *_QUESTIONS, *_TEXTS, "chosen")


def plain_name(name: object) -> str:
    return re.sub(r"[\s-]+", "_", str(name).strip().lower())


class Columns:
    """Reads the rows of one file, and remembers which of their columns it has used."""

    def __init__(self, chosen: Sequence[str] = ()) -> None:
        self.chosen = tuple(map(plain_name, chosen))
        self.seen: dict[str, None] = {}
        self.used: dict[str, None] = {}

    def holds_text(self, name: object) -> bool:
        return plain_name(name) in (self.chosen or _STARTS)

    def ambiguous(self, names: Iterable[object]) -> str:
        listed = ", ".join(str(name)[:40] for name in list(names)[:20]) or "none"
        if self.chosen:
            return f"it lacks column={','.join(self.chosen)}. Its columns are: {listed}."
        return f"its columns are: {listed}. Pick the text with column=NAME, or with column=PROMPT,ANSWER."

    def prompt(self, row: Any) -> Prompt | None:
        """None if the row is empty."""
        if is_conversation(row):
            return _chat(as_messages(row), None)
        if isinstance(row, list):
            return _tokens(row) if row else None
        if not isinstance(row, dict):
            return text if (text := as_text(row)).strip() else None
        values = {plain_name(name): value for name, value in row.items()}
        if not values.keys() >= set(self.chosen) or (values and not any(map(self.holds_text, values))):
            raise BadRow(self.ambiguous(row))
        filled = {name: value for name, value in values.items() if not _is_empty(value)}
        self.seen |= dict.fromkeys(filled)
        return self._read(filled)

    def _read(self, row: dict[str, Any]) -> Prompt | None:
        def first(names: Sequence[str]) -> str | None:
            return next((name for name in names if name in row), None)

        def take(name: str | None) -> Any:
            if name not in row:
                return None
            self.used[name] = None
            if name in _LISTS or (isinstance(row[name], str) and row[name].startswith("[{")):
                decoded = _decoded(row[name])
                if isinstance(decoded, str) and decoded.startswith("[{'"):
                    raise BadRow(
                        f"{name} is a list as numpy prints it, which loses its commas. Save it as JSON."
                    )
                return decoded if name in _LISTS or is_conversation(decoded) else row[name]
            return row[name]

        main, answer, context = first(_STARTS), first(_ANSWERS), None
        if self.chosen:
            main, answer = self.chosen[0], first(self.chosen[1:])
        elif main in _QUESTIONS and not answer and (text := first(_TEXTS)):
            if main == "prompt" and text == "text":
                raise BadRow(f"it has both prompt and text: {self.ambiguous(row)}")
            main = main if main == "prompt" else text
        elif main in _QUESTIONS:
            context = first([name for name in _CONTEXTS if name != main])
        elif main:
            answer = None
        asked, answered = take(main), take(answer)
        if _is_empty(asked):
            return self.prompt(answered)
        if main == "input_ids" or (isinstance(asked, list) and _is_whole(asked[0])):
            return _tokens(asked, take("labels"), take("attention_mask"))
        if main in _CHATS and not is_conversation(asked):
            raise BadRow(f'{main} is not a list of messages such as {{"role": "user", "content": "text"}}.')
        if context:
            asked = f"{as_text(asked)}\n\n{as_text(take(context))}"
        if answered is None and not is_conversation(asked):
            return self.prompt(as_text(asked))
        messages, ending = _turns(asked, "user"), _turns(answered, "assistant")
        # A chosen answer often repeats its prompt.
        messages = ending if messages[-1] in ending else messages + ending
        messages = _history(take("history")) + messages
        if messages[0].role != "system":
            messages = _turns(take(first(("system", "system_prompt"))), "system") + messages
        return _chat(messages, take("tools"))


def rows_in(value: Any, columns: Columns) -> list[Any]:
    """The rows of a file that holds one value."""
    if isinstance(value, list):
        return [value] if is_conversation(value) or (value and isinstance(value[0], int)) else value
    if not (value and isinstance(value, dict)):
        return [value] if value else []
    if not (names := list(filter(columns.holds_text, value))):
        lists = [each for each in value.values() if isinstance(each, list)]
        return rows_in(lists[0], columns) if len(lists) == 1 else [value]  # as in {"data": [...]}
    main = value[names[0]]
    if isinstance(main, list) and main and isinstance(main[0], list | str):
        # A batch, as a collator gives it: a list for each column.
        by_column = {name: each for name, each in value.items() if isinstance(each, list)}
        return [{name: each[i] for name, each in by_column.items() if each[i:]} for i in range(len(main))]
    return [value]


def _is_whole(value: Any) -> bool:
    return type(value) is int or (type(value) is float and value.is_integer())


def _is_empty(value: Any) -> bool:
    # pandas writes an empty cell as NaN, which equals nothing.
    return value is None or value != value or value == [] or (isinstance(value, str) and not value.strip())


def _decoded(value: Any) -> Any:
    """A list that a table holds as text: JSON, or Python's form of it as pandas writes."""
    for parse in (json.loads, ast.literal_eval) if isinstance(value, str) else ():
        try:
            return parse(value.strip())
        except (ValueError, SyntaxError, RecursionError, MemoryError, TypeError):
            continue
    return value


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


def _chat(messages: tuple[Message, ...], tools: Any) -> Prompt | None:
    if not any(message.content.strip() or message.extra.get("tool_calls") for message in messages):
        return None
    if not tools:
        return messages
    tools = [_decoded(tool) for tool in tools] if isinstance(tools, list) else [tools]
    if not all(isinstance(tool, dict) for tool in tools):
        raise BadRow("tools is not a list of JSON schemas.")
    return ToolChat(messages=messages, tools=without_nulls(tools))


def _tokens(ids: Any, labels: Any = None, mask: Any = None) -> Tokens | None:
    for name, each, least in zip(_TOKEN_COLUMNS, (ids, labels, mask), (0, -100, 0), strict=True):
        if each is not None:
            if not isinstance(each, list) or not all(_is_whole(n) and (n >= 0 or n == least) for n in each):
                raise BadRow(f"{name} is not a list of whole numbers from 0{', or -100' * (least < 0)}.")
            if len(each) != len(ids):
                raise BadRow(f"it has {len(ids)} input_ids, but {len(each)} {name}.")
    kept = [index for index in range(len(ids)) if mask is None or mask[index]]
    if not kept:
        return None
    return Tokens(ids=[ids[i] for i in kept], labels=labels and [labels[i] for i in kept])
