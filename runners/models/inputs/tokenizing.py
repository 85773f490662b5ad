"""Turns a prompt into the tokens and labels that TRL's SFTTrainer makes of it."""

import json
from collections.abc import Sequence

from jinja2 import TemplateError
from transformers import AutoTokenizer

from runners.cell import Model
from runners.declared.prompts import (
    PICTURE_MARK,
    Chat,
    Completion,
    Illustrated,
    Message,
    Prompt,
    Tokens,
    with_texts,
    without_marks,
)
from runners.errors import UsageError
from runners.models.batch import IGNORED
from runners.models.checkpoint.files import has_tokenizer
from runners.models.inputs.pictures import Illustrator
from runners.models.inputs.rendered_chat import CharRange, RenderedChat, num_shared

_REFUSALS = (TemplateError, TypeError, ValueError)
_QUOTED = 12  # characters of a row that make an error a quotation of it
_MARK_AMONG_BYTES = "\x1a"  # a picture's place, where there is no tokenizer


class Encoder:
    """Tokenizes prompts with a checkpoint's tokenizer. With none, as for a miniature, a token is a byte."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._tokenizer = None
        if not model.miniature and model.folder and has_tokenizer(model.folder):
            self._tokenizer = AutoTokenizer.from_pretrained(
                model.folder, trust_remote_code=model.trust_remote_code
            )
        self.illustrator = Illustrator(model) if model.traits.vision else None
        self.remarks: dict[str, None] = {}  # an ordered set

    def encode(self, prompt: Prompt) -> Tokens:
        if isinstance(prompt, Illustrated):
            return self._with_pictures(prompt)
        if isinstance(prompt, Tokens):
            return self._fitted(prompt)
        if isinstance(prompt, str):
            return Tokens(ids=self._ids(self._ended(prompt), add_special_tokens=True))
        if isinstance(prompt, Completion):
            ids = self._ids(prompt.prompt + self._ended(prompt.completion), add_special_tokens=True)
            return _after_prompt(Tokens(ids=ids), self._ids(prompt.prompt, add_special_tokens=True))
        if isinstance(prompt, Chat):
            chat = prompt
        else:  # a conversation that an input's own file lists
            num_asked = 0 if prompt[-1].role == "assistant" else len(prompt)
            chat = Chat(messages=prompt, num_asked=num_asked, assistant_only=True)
        if not (self._tokenizer and self._tokenizer.chat_template):
            return self._without_template(chat)
        try:
            try:
                return self._through_template(chat)
            except _REFUSALS:
                return self._through_template(_with_parsed_arguments(chat))
        except _REFUSALS as error:
            cause = type(error).__name__ if _quotes(str(error), chat) else error
            raise UsageError(f"the chat template of {self._model.name} refuses it: {cause}") from None

    def _with_pictures(self, row: Illustrated) -> Tokens:
        if not self.illustrator:
            self.remarks["The model has no vision tower, so the pictures were left out."] = None
            return self.encode(without_marks(row.prompt))
        if row.problem or isinstance(row.prompt, Tokens):
            raise UsageError(f"{row.problem} To test the text alone, name its column with column=.")
        token = self.illustrator.family.token
        mark = self._tokenizer.convert_ids_to_tokens(token) if self._tokenizer else _MARK_AMONG_BYTES
        tokens = self.encode(with_texts(row.prompt, lambda text: text.replace(PICTURE_MARK, mark or "")))
        if (count := tokens.ids.count(token)) != len(row.pictures):
            name = self._model.name
            raise UsageError(
                f"it has {len(row.pictures)} pictures, and the tokenizer of {name} marks {count}."
            )
        return self.illustrator.expanded(tokens, row.pictures)

    def _ended(self, text: str) -> str:
        end = (self._tokenizer and self._tokenizer.eos_token) or ""
        return text if text.endswith(end) else text + end

    def _through_template(self, chat: Chat) -> Tokens:
        rendered = RenderedChat(self._tokenizer, chat)
        if any(name not in rendered.text for name in rendered.called_tools()):
            self.remarks["Its chat template leaves out tool calls."] = None
        tokens = rendered.marked_by_template() if chat.assistant_only else None
        if not tokens:
            spans = list(rendered.turns()) if chat.assistant_only else None
            tokens = self._labelled(rendered.text, spans, chat, add_special_tokens=False)
        if not chat.num_asked or chat.awaits_answer:
            return tokens
        return _after_prompt(tokens, self._ids(rendered.prompt(), add_special_tokens=False))

    def _without_template(self, chat: Chat) -> Tokens:
        text, spans = _plain_text(chat.messages)
        said = [span for span, message in zip(spans, chat.messages, strict=True) if _is_learnt(message)]
        tokens = self._labelled(text, said if chat.assistant_only else None, chat, add_special_tokens=True)
        if not chat.num_asked or chat.awaits_answer:
            return tokens
        return _after_prompt(tokens, self._ids(text[: spans[chat.num_asked][0]], add_special_tokens=True))

    def _fitted(self, tokens: Tokens) -> Tokens:
        size = self._model.traits.vocab_size
        if not self._model.miniature or max(tokens.ids + (tokens.labels or ())) < size:
            return tokens
        self.remarks[f"Token ids were taken modulo the miniature's vocabulary of {size}."] = None
        labels = tokens.labels and [label if label == IGNORED else label % size for label in tokens.labels]
        return Tokens(ids=[token % size for token in tokens.ids], labels=labels, starts=tokens.starts)

    def _ids(self, text: str, add_special_tokens: bool) -> list[int]:
        if not self._tokenizer:
            traits, mark = self._model.traits, ord(_MARK_AMONG_BYTES)
            marks = {mark: traits.vision.token} if traits.vision else {}
            return [marks.get(byte, byte % traits.vocab_size) for byte in text.encode()]
        return self._tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)

    def _labelled(
        self, text: str, spans: Sequence[CharRange] | None, chat: Chat, add_special_tokens: bool
    ) -> Tokens:
        """The text's tokens, labelled within `spans`. With None, or for a question alone, all are."""
        ids = self._ids(text, add_special_tokens)
        if spans is None or all(message.role != "assistant" for message in chat.messages):
            return Tokens(ids=ids)
        labels = [IGNORED] * len(ids)
        for span in spans:
            # Not every tokenizer gives offsets. The tokens before a place are those that its prefix shares.
            start, stop = (num_shared(ids, self._ids(text[:edge], add_special_tokens)) for edge in span)
            labels[start:stop] = ids[start:stop]
        return Tokens(ids=ids, labels=labels)


def _after_prompt(tokens: Tokens, prompt_ids: Sequence[int]) -> Tokens:
    """Masks the prompt's labels. It ends where the ids first differ, as tokens may merge across the seam."""
    start = num_shared(tokens.ids, prompt_ids)
    return tokens.but(labels=(IGNORED,) * start + (tokens.labels or tokens.ids)[start:])


def _is_learnt(message: Message) -> bool:
    return message.role == "assistant" and message.extra.get("weight") != 0


def _with_parsed_arguments(chat: Chat) -> Chat:
    """A copy with tool calls' arguments parsed: OpenAI stores JSON text, and some templates need a dict."""
    chat = chat.model_copy(deep=True)
    for message in chat.messages:
        for call in message.extra.get("tool_calls", ()):
            function = call.get("function", {})
            if isinstance(function.get("arguments"), str):
                function["arguments"] = json.loads(function["arguments"] or "{}")
    return chat


def _quotes(error: str, chat: Chat) -> bool:
    """Whether an error's message repeats the user's data, and so must not be shown."""
    row = "\n".join(f"{message.content}\n{message.extra}" for message in chat.messages)
    pieces = (error[start : start + _QUOTED] for start in range(len(error) - _QUOTED + 1))
    short = (message.content for message in chat.messages if len(message.content.strip()) > 3)
    return any(piece in row for piece in pieces) or any(content in error for content in short)


def _plain_text(messages: Sequence[Message]) -> tuple[str, list[CharRange]]:
    """The messages joined by line breaks, and where each of them lies."""
    text = ""
    spans: list[CharRange] = []
    for message in messages:
        if spans:
            text += "\n"
        start = len(text)
        calls = message.extra.get("tool_calls")
        text += message.content + (json.dumps(calls, sort_keys=True) if calls else "")
        spans.append((start, len(text)))
    return text, spans
