"""Chooses the prompts of a batch, cuts them to fit, and fills up with built-in ones."""

import itertools
import math
import random

from runners.cell import Input, Model
from runners.declared.prompts import (
    MIN_PROMPTS,
    MIN_TOKENS,
    USUAL_TOKENS,
    Chat,
    Message,
    Tokens,
    given_tokens,
    is_packed,
)
from runners.errors import UsageError
from runners.models.batch import IGNORED, Document
from runners.models.inputs.pictures import TokensWithPictures
from runners.models.inputs.tokenizing import Encoder

_LEAST_PACKED = 2  # documents in a row, without which none can leak into another
_FILLER_PROMPTS = (
    "Name three rivers in Europe.",
    "Why does ice float on water, and why does it matter?",
    "Translate 'good morning' into French.",
    "What is 17 times 23?",
    "Write a line of Python that reverses a list.",
    "Describe the moon in one short sentence.",
    "How long should an egg boil?",
    "Explain what a gradient is to a child of ten.",
    "List two uses of copper.",
    "Which planet has the most moons, and how do we know?",
)


class PromptDocuments:
    """The documents that an input's prompts give for one model. Raises if they cannot test it."""

    def __init__(self, spec: Input, model: Model, seed: int) -> None:
        self._spec = spec
        self._model = model
        self.encoder = Encoder(model)
        self.length = min(spec.length or model.traits.max_positions, model.traits.max_positions)
        # Rows that come packed stay as they are. Other prompts are packed here, if the input says so.
        self._packs = spec.rows == "packed" and not any(map(is_packed, spec.prompts))
        self._num_rows = None if self._packs else spec.batch_size
        chosen = self._choose(seed)
        self.num_prompts = len(chosen)
        self.num_cut = sum(len(tokens.ids) > self.length for tokens in chosen)
        self._of_prompts = [self._documents(tokens) for tokens in chosen]
        if not all(map(given_tokens, spec.prompts)):  # those are replayed as they are
            self._fill_up()
        self.num_fillers = len(self._of_prompts) - len(chosen)
        if not any(map(_needs_attention, self.documents)):
            raise UsageError(self._why_untestable())
        if model.traits.vision and not any(document.pictures for document in self.documents):
            raise UsageError(
                f"Input {spec.name}: for {model.name}, the batch is left with no picture. "
                "Raise length or batch_size."
            )
        if all(label == IGNORED for document in self.documents for label in document.labels):
            cause = f"within {self.length} tokens. Raise length" if self.num_cut else "at all. Add labels"
            raise UsageError(f"Input {spec.name}: for {model.name}, no row has a label {cause}.")

    @property
    def documents(self) -> list[Document]:
        return list(itertools.chain(*self._of_prompts))

    def rows(self) -> list[list[Document]]:
        if not self._packs:
            return self._of_prompts
        documents = self.documents
        size = max(_LEAST_PACKED, math.ceil(len(documents) / (self._spec.batch_size or MIN_PROMPTS)))
        return [documents[first : first + size] for first in range(0, len(documents), size)]

    def remarks(self) -> list[str]:
        remarks = list(self.encoder.remarks)
        if self._spec.origin and self._spec.origin.split:
            remarks.append(f"They are from the split {self._spec.origin.split}.")
        if any(map(is_packed, self._spec.prompts)):
            remarks.append(f"The rows are packed, and hold {len(self.documents):,} documents.")
        return remarks

    def _choose(self, seed: int) -> list[Tokens]:
        """A random sample of the prompts, packed rows before others, tokenized and in their own order."""
        spec = self._spec
        chosen: dict[int, Tokens] = {}
        num_tokens = 0
        has_budget = spec.origin and not spec.batch_size
        order = random.Random(seed).sample(range(len(spec.prompts)), len(spec.prompts))
        order.sort(key=lambda index: not is_packed(spec.prompts[index]))
        for index in order[: self._num_rows]:
            tokens = self._encode(index)
            num_tokens += min(len(tokens.ids), self.length)
            if has_budget and len(chosen) >= MIN_PROMPTS and num_tokens > USUAL_TOKENS:
                break
            chosen[index] = tokens
        return [chosen[index] for index in sorted(chosen)]

    def _encode(self, index: int) -> Tokens:
        spec = self._spec
        model = self._model
        try:
            tokens = self.encoder.encode(spec.prompts[index])
            if not tokens.ids:
                raise UsageError("it has no tokens. Remove it.")
            largest = max(max(document.ids + document.labels) for document in self._documents(tokens))
            if largest >= model.traits.vocab_size:
                raise UsageError(f"it has the token {largest}, which {model.name} has no embedding for.")
        except UsageError as error:
            # Prompts that the input's own file lists come before those that were drawn.
            places = spec.origin.places if spec.origin else ()
            drawn = index - (len(spec.prompts) - len(places))
            place = places[drawn] if drawn >= 0 else f"prompt {index + 1}"
            raise UsageError(f"Input {spec.name}, {place}: {error}") from None
        return tokens

    def _documents(self, tokens: Tokens) -> list[Document]:
        """The documents of one row, cut to the length. No label leads from one document to the next."""
        spans = list(itertools.pairwise((0, *tokens.starts, len(tokens.ids))))
        # The first document leaves half of a cut row to the others, so that the row is still packed.
        first_stop = spans[0][1]
        most = max(math.ceil(self.length / 2), self.length - (len(tokens.ids) - first_stop))
        spans[0] = (0, min(first_stop, most))
        documents = []
        room = self.length
        for start, stop in spans:
            stop = min(stop, start + room)
            if stop <= start:
                break
            labels = (tokens.labels or tokens.ids)[start + 1 : stop]
            documents.append(Document(ids=tokens.ids[start:stop], labels=(*labels, IGNORED)))
            room -= stop - start
        if isinstance(tokens, TokensWithPictures) and self.encoder.illustrator:
            return [self.encoder.illustrator.cut(documents[0], tokens.pictures)]
        return documents

    def _fill_up(self) -> None:
        spec = self._spec
        is_chat = any(isinstance(prompt, Chat | tuple) for prompt in spec.prompts)
        num_wanted = spec.batch_size or MIN_PROMPTS
        if self._packs and spec.batch_size:
            num_wanted *= _LEAST_PACKED
        num_tokens = sum(len(document.ids) for document in self.documents if _needs_attention(document))
        for text in itertools.cycle(_FILLER_PROMPTS):
            if len(self._of_prompts) >= num_wanted and (self._num_rows or num_tokens >= MIN_TOKENS):
                return
            filler = (Message(role="user", content=text),) if is_chat else text
            self._of_prompts.append(self._documents(self.encoder.encode(filler)))
            num_tokens += len(self._of_prompts[-1][0].ids)

    def _why_untestable(self) -> str:
        spec = self._spec
        lengths = [len(document.ids) for document in self.documents]
        if max(lengths) == 1:
            cause = "is one token, so no token attends to another and none has a label"
        else:
            cause = "is one token or repeats one, so attention changes nothing"
        which = f"each of the {len(lengths)} prompts in the batch"
        fix = "Use longer prompts"
        if spec.length in lengths:
            which += f", cut to length={spec.length},"
            fix = "Raise length"
        if spec.batch_size:
            fix += ", or leave batch_size unset, so that built-in prompts are added"
        return f"Input {spec.name}: for {self._model.name}, {which} {cause}. {fix}."


def _needs_attention(document: Document) -> bool:
    """Whether attention's weights matter. Over one token, or copies of it, any weights give one result."""
    return len(set(document.ids)) > 1
