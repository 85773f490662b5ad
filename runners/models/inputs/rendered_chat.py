"""A conversation as a chat template writes it, and where the assistant's turns lie in that text."""

import itertools
import operator
import re
from collections.abc import Iterator, Sequence
from typing import Any

from runners.declared.prompts import Chat, Tokens
from runners.models.batch import IGNORED

CharRange = tuple[int, int]  # start and stop, in a text
_MARKS_TURNS = re.compile(r"\{%-?\s*generation\s*-?%\}")
_ANCHOR = 20  # characters of a turn by which it is found again


class RenderedChat:
    def __init__(self, tokenizer: Any, chat: Chat) -> None:
        self._tokenizer = tokenizer
        self._chat = chat
        self._options: dict[str, Any] = {"tools": list(chat.tools) or None, **chat.template_options}
        self._messages = [
            {"role": message.role, "content": message.content, **message.extra} for message in chat.messages
        ]
        self.text = self._render(len(self._messages), chat.awaits_answer)

    def _render(self, count: int, asks: bool, **overrides: bool) -> Any:
        """The first `count` messages. If `asks`, the header of the assistant's next turn follows them."""
        options = {**self._options, "tokenize": False, **overrides}
        if asks:
            options["add_generation_prompt"] = True
        return self._tokenizer.apply_chat_template(self._messages[:count], **options)

    def prompt(self) -> str:
        return self._render(self._chat.num_asked, True)

    def called_tools(self) -> list[str]:
        calls = [call for message in self._messages for call in message.get("tool_calls", ())]
        return [str(call.get("function", {}).get("name", "")) for call in calls]

    def marked_by_template(self) -> Tokens | None:
        """The tokens, labelled in the template's own `{% generation %}` blocks. None if it has none."""
        if not self._tokenizer.is_fast:
            return None
        name = self._options.get("chat_template")
        if not _MARKS_TURNS.search(self._tokenizer.get_chat_template(name, self._options["tools"])):
            return None
        with_mask = {"tokenize": True, "return_dict": True, "return_assistant_tokens_mask": True}
        marked = self._render(len(self._messages), self._chat.awaits_answer, **with_mask)
        ids = marked["input_ids"]
        mask = marked["assistant_masks"]
        labels = [token if is_said else IGNORED for token, is_said in zip(ids, mask, strict=True)]
        return Tokens(ids=ids, labels=labels) if any(mask) else None

    def turns(self) -> Iterator[CharRange]:
        """The assistant's turns, each from the end of its header to the end of the token that closes it.

        The text up to a turn is usually a prefix of the whole. Where a template rewrites earlier turns, as
        Qwen3's drops their reasoning, the turn is found by its words.
        """
        stop = 0
        for index, message in enumerate(self._messages):
            if message["role"] != "assistant":
                continue
            words = message["content"].strip()
            start = self._start_after_prefix(index)
            if start is None:
                # The question may have the answer's words in it.
                question = self._messages[index - 1]["content"].strip() if index else ""
                asked = self.text.find(question, stop)
                start = self.text.find(words[:_ANCHOR], stop if asked < 0 else asked + len(question))
                if start < 0 or not words:
                    continue
            through = self._render(index + 1, asks=False).rstrip()
            if self.text.startswith(through):
                stop = len(through)
            else:
                stop = self._closed(max(start, self.text.find(words[-_ANCHOR:], start)))
            if message.get("weight") != 0:  # as OpenAI marks a turn that is not to be learnt
                yield start, stop

    def _start_after_prefix(self, index: int) -> int | None:
        """Where a turn starts, if the text of the messages before it is a prefix of the whole."""
        if index == 0:
            return None
        asking = self._render(index, asks=True)
        if self.text.startswith(asking) or self.text.startswith(self._render(index, asks=False)):
            return num_shared(self.text, asking)
        return None

    def _closed(self, position: int) -> int:
        """The end of the first special token from `position` on, or else of the text."""
        special = [token.content for token in self._tokenizer.added_tokens_decoder.values() if token.special]
        found = [(self.text.find(token, position), len(token)) for token in special]
        start, length = min((place for place in found if place[0] >= 0), default=(len(self.text), 0))
        return start + length


def num_shared(one: Sequence[Any], other: Sequence[Any]) -> int:
    """The length of their common prefix."""
    return sum(itertools.takewhile(bool, map(operator.eq, one, other)))
