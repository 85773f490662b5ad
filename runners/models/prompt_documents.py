"""Chooses the prompts of a batch, cuts them to fit, and fills up with built-in ones."""

import itertools
import random

from runners.cell import Input, Model
from runners.errors import UsageError
from runners.models.batch import IGNORED, Document
from runners.models.tokenizing import Encoder
from runners.prompts import MIN_PROMPTS, MIN_TOKENS, USUAL_TOKENS, Message, Tokens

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
    def __init__(self, spec: Input, model: Model, seed: int) -> None:
        self._spec, self._model, self.encoder = spec, model, Encoder(model)
        self.length = min(spec.length or model.traits.max_positions, model.traits.max_positions)
        self._num_rows = None if spec.rows == "packed" else spec.batch_size
        chosen = self._choose(seed)
        self.num_prompts, self.num_cut = len(chosen), sum(len(each.ids) > self.length for each in chosen)
        self.documents = [self._document(each) for each in chosen]
        if not all(isinstance(prompt, Tokens) for prompt in spec.prompts):  # those are replayed as they are
            self._fill_up()
        if not any(map(_needs_attention, self.documents)):
            raise UsageError(self._why_untestable())
        if all(label == IGNORED for document in self.documents for label in document.labels):
            cause = f"within {self.length} tokens. Raise length" if self.num_cut else "at all. Add labels"
            raise UsageError(f"Input {spec.name}: for {model.name}, no row has a label {cause}.")

    def _choose(self, seed: int) -> list[Tokens]:
        spec, chosen, num_tokens = self._spec, dict[int, Tokens](), 0
        has_budget = spec.origin and not spec.batch_size
        for index in random.Random(seed).sample(range(len(spec.prompts)), len(spec.prompts))[
            : self._num_rows
        ]:
            tokens = self._encode(index)
            num_tokens += min(len(tokens.ids), self.length)
            if has_budget and len(chosen) >= MIN_PROMPTS and num_tokens > USUAL_TOKENS:
                break
            chosen[index] = tokens
        return [chosen[index] for index in sorted(chosen)]

    def _encode(self, index: int) -> Tokens:
        spec, model = self._spec, self._model
        try:
            tokens = self.encoder.encode(spec.prompts[index])
            if not tokens.ids:
                raise UsageError("it has no tokens. Remove it.")
            used = tokens.ids[: self.length] + (tokens.labels or ())[: self.length]
            if max(used) >= model.traits.vocab_size:
                raise UsageError(f"it has the token {max(used)}, which {model.name} has no embedding for.")
        except UsageError as error:
            # Prompts that the input's own file lists come before those that were drawn.
            places = spec.origin.places if spec.origin else ()
            drawn = index - (len(spec.prompts) - len(places))
            place = places[drawn] if drawn >= 0 else f"prompt {index + 1}"
            raise UsageError(f"Input {spec.name}, {place}: {error}") from None
        return tokens

    def _document(self, tokens: Tokens) -> Document:
        targets = tokens.labels and (*tokens.labels[1 : self.length], IGNORED)
        return Document(ids=tokens.ids[: self.length], first_labelled=0, targets=targets)

    def _fill_up(self) -> None:
        is_chat = any(not isinstance(prompt, str) for prompt in self._spec.prompts)
        num_tokens = sum(len(each.ids) for each in self.documents if _needs_attention(each))
        for text in itertools.cycle(_FILLER_PROMPTS):
            has_rows = len(self.documents) >= (self._spec.batch_size or MIN_PROMPTS)
            if has_rows and (self._num_rows or num_tokens >= MIN_TOKENS):
                return
            filler = (Message(role="user", content=text),) if is_chat else text
            self.documents.append(self._document(self.encoder.encode(filler)))
            num_tokens += len(self.documents[-1].ids)

    def _why_untestable(self) -> str:
        spec, lengths = self._spec, [len(document.ids) for document in self.documents]
        if max(lengths) == 1:
            cause = "is one token, so no token attends to another and none has a label"
        else:
            cause = "is one token or repeats one, so attention changes nothing"
        which, fix = f"each of the {len(lengths)} prompts in the batch", "Use longer prompts"
        if spec.length in lengths:
            which, fix = f"{which}, cut to length={spec.length},", "Raise length"
        if spec.batch_size:
            fix += ", or leave batch_size unset, so that built-in prompts are added"
        return f"Input {spec.name}: for {self._model.name}, {which} {cause}. {fix}."


def _needs_attention(document: Document) -> bool:
    """Attention over one token, or over copies of it, returns that token's value whatever its weights are."""
    return len(set(document.ids)) > 1
