"""Turns a prompt into tokens, and labels the assistant's turns."""

import itertools
import json
import operator
import re
from collections.abc import Iterator, Sequence
from typing import Any

from jinja2 import TemplateError
from transformers import AutoTokenizer

from runners.cell import Model
from runners.errors import UsageError
from runners.models.batch import IGNORED
from runners.models.files import has_tokenizer
from runners.prompts import Message, Prompt, Tokens, ToolChat

_Span = tuple[int, int]  # of characters
_MARKS_TURNS = re.compile(r"\{%-?\s*generation\s*-?%\}")
_ANCHOR = 20  # characters of a turn by which it is found again


class Encoder:
    def __init__(self, model: Model) -> None:
        self._model, self._tokenizer = model, None
        if not model.miniature and model.folder and has_tokenizer(model.folder):
            self._tokenizer = AutoTokenizer.from_pretrained(
                model.folder, trust_remote_code=model.trust_remote_code
            )
        self.remarks: dict[str, None] = {}

    def encode(self, prompt: Prompt) -> Tokens:
        if isinstance(prompt, Tokens):
            return self._fitted(prompt)
        if isinstance(prompt, str):
            return Tokens(ids=self._ids(prompt, add_special_tokens=True))
        messages, tools = (prompt.messages, prompt.tools) if isinstance(prompt, ToolChat) else (prompt, ())
        if not (self._tokenizer and self._tokenizer.chat_template):
            return self._labelled(*_plain_text(messages), add_special_tokens=True)
        try:
            return self._through_template(_Chat(self._tokenizer, messages, tools))
        except (TemplateError, TypeError, ValueError) as error:
            raise UsageError(f"the chat template of {self._model.name} refuses it: {error}") from None

    def _through_template(self, chat: "_Chat") -> Tokens:
        if any(name not in chat.text for name in chat.called_tools()):
            self.remarks["Its chat template leaves out tool calls."] = None
        return chat.marked_by_template() or self._labelled(
            chat.text, list(chat.turns()), add_special_tokens=False
        )

    def _fitted(self, tokens: Tokens) -> Tokens:
        size = self._model.traits.vocab_size
        if not self._model.miniature or max(tokens.ids + (tokens.labels or ())) < size:
            return tokens
        self.remarks[f"Token ids were taken modulo the miniature's vocabulary of {size}."] = None
        labels = tokens.labels and [label if label == IGNORED else label % size for label in tokens.labels]
        return Tokens(ids=[token % size for token in tokens.ids], labels=labels)

    def _ids(self, text: str, add_special_tokens: bool) -> list[int]:
        if not self._tokenizer:
            return [byte % self._model.traits.vocab_size for byte in text.encode()]
        return self._tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)

    def _labelled(self, text: str, spans: Sequence[_Span], add_special_tokens: bool) -> Tokens:
        """With no span, as for a question alone, every token is labelled."""
        ids = self._ids(text, add_special_tokens)
        labels = [IGNORED] * len(ids)
        for span in spans:
            # Not every tokenizer gives offsets. The tokens before a place are those that its prefix shares.
            start, stop = (_num_shared(ids, self._ids(text[:edge], add_special_tokens)) for edge in span)
            labels[start:stop] = ids[start:stop]
        return Tokens(ids=ids, labels=labels if spans else None)


class _Chat:
    def __init__(self, tokenizer: Any, messages: Sequence[Message], tools: Sequence[dict[str, Any]]) -> None:
        self._tokenizer, self._tools = tokenizer, list(tools) or None
        self._messages = [{"role": each.role, "content": each.content, **each.extra} for each in messages]
        self._asks = messages[-1].role != "assistant"
        self.text = self._render(len(messages), self._asks)

    def _render(self, count: int, asks: bool, **options: bool) -> Any:
        options = {"tokenize": False, "add_generation_prompt": asks, **options}
        return self._tokenizer.apply_chat_template(self._messages[:count], tools=self._tools, **options)

    def called_tools(self) -> list[str]:
        calls = [call for message in self._messages for call in message.get("tool_calls", ())]
        return [str(call.get("function", {}).get("name", "")) for call in calls]

    def marked_by_template(self) -> Tokens | None:
        if not (
            self._tokenizer.is_fast
            and _MARKS_TURNS.search(self._tokenizer.get_chat_template(None, self._tools))
        ):
            return None
        marked = self._render(
            len(self._messages),
            self._asks,
            tokenize=True,
            return_dict=True,
            return_assistant_tokens_mask=True,
        )
        ids, mask = marked["input_ids"], marked["assistant_masks"]
        labels = [token if is_said else IGNORED for token, is_said in zip(ids, mask, strict=True)]
        return Tokens(ids=ids, labels=labels) if any(mask) else None

    def turns(self) -> Iterator[_Span]:
        """Each of the assistant's, from the end of its header to the end of the token that closes it.

        The text up to a turn is usually a prefix of the whole. Where a template rewrites earlier turns, as
        Qwen3's drops their reasoning, the turn is found by its words.
        """
        stop = 0
        for index, message in enumerate(self._messages):
            if message["role"] != "assistant":
                continue
            words = message["content"].strip()
            start = _num_shared(self.text, asking := self._render(index, True)) if index else 0
            if not (index and (start == len(asking) or self.text.startswith(self._render(index, False)))):
                # The question may have the answer's words in it.
                question = self._messages[index - 1]["content"].strip() if index else ""
                asked = self.text.find(question, stop)
                start = self.text.find(words[:_ANCHOR], stop if asked < 0 else asked + len(question))
                if start < 0 or not words:
                    continue
            if self.text.startswith(through := self._render(index + 1, False).rstrip()):
                stop = len(through)
            else:
                stop = self._closed(max(start, self.text.find(words[-_ANCHOR:], start)))
            if message.get("weight") != 0:  # as OpenAI marks a turn that is not to be learnt
                yield start, stop

    def _closed(self, position: int) -> int:
        special = [token.content for token in self._tokenizer.added_tokens_decoder.values() if token.special]
        found = [(place, len(token)) for token in special if (place := self.text.find(token, position)) >= 0]
        return sum(min(found, default=(len(self.text), 0)))


def _plain_text(messages: Sequence[Message]) -> tuple[str, list[_Span]]:
    text, spans = "", []
    for number, message in enumerate(messages):
        calls = message.extra.get("tool_calls")
        start = len(text := text + "\n" * bool(number))
        text += message.content + (json.dumps(calls, sort_keys=True) if calls else "")
        spans += [(start, len(text))] * (message.role == "assistant" and message.extra.get("weight") != 0)
    return text, spans


def _num_shared(one: Sequence[Any], other: Sequence[Any]) -> int:
    return sum(itertools.takewhile(bool, map(operator.eq, one, other)))
