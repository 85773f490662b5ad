"""Turns an input's settings into documents of tokens, arranged in rows."""

import itertools
import random
from collections.abc import Callable

from transformers import AutoTokenizer

from runners.cell import Input, Message, Model, Prompt
from runners.errors import UsageError
from runners.jobs import InputJob
from runners.models.batch import Batch, Document, Row
from runners.models.files import has_tokenizer
from runners.records import Record

MIN_TOKENS = 256  # with fewer, the ratio of a correct run is too noisy
MIN_PROMPTS = 8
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


def run(job: InputJob) -> None:
    _prompt_documents(job.input, job.model)
    Record().write(job.folder / "accepted.json")


def make_batch(spec: Input, model: Model, seed: int) -> Batch:
    rng = random.Random(seed)
    if spec.prompts:
        documents = _prompt_documents(spec, model)
        size = -(-len(documents) // (spec.batch_size or MIN_PROMPTS)) if spec.rows == "packed" else 1
        groups = [documents[first : first + size] for first in range(0, len(documents), size)]
    else:
        vocab_size = model.traits.vocab_size
        groups = [[_random_document(n, vocab_size, rng) for n in row] for row in _random_lengths(spec, rng)]
    # Rows are dealt out to the ranks in turn, so plain alternation would give each rank of dp2 one side only.
    # A cycle of a prime length mixes them.
    mixed = [True, False, False, True, False, True, True]
    sides = itertools.cycle({"left": [True], "right": [False], "both": mixed}[spec.side])
    is_packed = spec.rows == "packed"
    rows = [Row(documents=tuple(group), pad_left=next(sides) and not is_packed) for group in groups]
    return Batch(rows=tuple(rows), packed=is_packed)


def _random_lengths(spec: Input, rng: random.Random) -> list[list[int]]:
    assert spec.length and spec.batch_size, "the driver fills these in"
    length, rows = spec.length, range(spec.batch_size)
    if spec.rows == "full":
        return [[length] for _ in rows]
    if spec.rows == "padded":
        return [[length if row == 0 else rng.randint(max(2, length // 2), length)] for row in rows]
    packed = []
    for _ in rows:
        num_documents = min(3, length // 2)
        cuts = sorted(rng.randint(0, length - 2 * num_documents) for _ in range(num_documents - 1))
        edges = [0, *cuts, length - 2 * num_documents]
        packed.append([2 + stop - start for start, stop in itertools.pairwise(edges)])
    return packed


def _random_document(length: int, vocab_size: int, rng: random.Random) -> Document:
    """Random tokens, of which a prefix of random length has no labels.

    Microbatches then differ in their number of labels, which exposes a loss that averages their means.
    """
    ids = tuple(rng.randrange(vocab_size) for _ in range(length))
    return Document(ids=ids, first_labelled=rng.randrange(max(1, 2 * (length - 1) // 3)))


def _prompt_documents(spec: Input, model: Model) -> list[Document]:
    encode = _encoder(model)
    length = min(spec.length or model.traits.max_positions, model.traits.max_positions)
    is_chat = any(not isinstance(prompt, str) for prompt in spec.prompts)
    fillers = [(Message(role="user", content=text),) if is_chat else text for text in _FILLER_PROMPTS]
    num_rows = None if spec.rows == "packed" else spec.batch_size
    encoded = [encode(prompt)[:length] for prompt in spec.prompts[:num_rows]]
    num_tokens = sum(len(ids) for ids in encoded if _needs_attention(ids))
    for filler in itertools.cycle(fillers):
        if len(encoded) >= (spec.batch_size or MIN_PROMPTS) and (num_rows or num_tokens >= MIN_TOKENS):
            break
        encoded.append(encode(filler)[:length])
        num_tokens += len(encoded[-1])
    for number, ids in enumerate(encoded, 1):
        if not ids:
            raise UsageError(f"Prompt {number} of {spec.name} has no tokens. Remove it.")
        if max(ids) >= model.traits.vocab_size:
            raise UsageError(
                f"Prompt {number} has the token {max(ids)}, which {model.name} has no embedding for."
            )
    if not any(map(_needs_attention, encoded)):
        raise UsageError(_why_untestable(encoded, spec, model))
    return [Document(ids=tuple(ids), first_labelled=0) for ids in encoded]


def _needs_attention(ids: list[int]) -> bool:
    """Attention over one token, or over copies of it, returns that token's value whatever its weights are."""
    return len(set(ids)) > 1


def _why_untestable(encoded: list[list[int]], spec: Input, model: Model) -> str:
    if max(map(len, encoded)) == 1:
        cause = "is one token, so no token attends to another and none has a label"
    else:
        cause = "is one token or repeats one, so attention changes nothing"
    which = f"each of the {len(encoded)} prompts in the batch"
    fix = "Put a longer prompt first"
    if spec.length and any(len(ids) == spec.length for ids in encoded):
        which, fix = f"{which}, cut to length={spec.length},", "Raise length"
    return (
        f"Input {spec.name}: for {model.name}, {which} {cause}. "
        f"{fix}, or leave batch_size unset, so that built-in prompts are added."
    )


def _encoder(model: Model) -> Callable[[Prompt], list[int]]:
    if model.miniature or not model.folder or not has_tokenizer(model.folder):
        return lambda prompt: [byte % model.traits.vocab_size for byte in _plain_text(prompt).encode()]
    tokenizer = AutoTokenizer.from_pretrained(model.folder, trust_remote_code=model.trust_remote_code)

    def encode(prompt: Prompt) -> list[int]:
        if isinstance(prompt, str) or not tokenizer.chat_template:
            return tokenizer.encode(_plain_text(prompt))
        messages = [message.model_dump() for message in prompt]
        asks = prompt[-1].role != "assistant"
        return tokenizer.apply_chat_template(messages, add_generation_prompt=asks, return_dict=False)

    return encode


def _plain_text(prompt: Prompt) -> str:
    return prompt if isinstance(prompt, str) else "\n".join(message.content for message in prompt)
