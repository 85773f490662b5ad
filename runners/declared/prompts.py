"""What a document is made from, and what is known of a batch of them."""

from collections.abc import Callable
from typing import Any

from runners.base.records import Record

# Unless `batch_size` says otherwise, a batch has at least 8 documents. It takes more, up to 32 from a file,
# while they fit in this many tokens.
MIN_PROMPTS = 8
USUAL_PROMPTS = 32
USUAL_TOKENS = 8192
MIN_TOKENS = 256  # with fewer, the ratio of a correct run is too noisy
PICTURE_MARK = "<image>"  # as LLaMA-Factory and ms-swift write it


class Message(Record):
    role: str
    content: str
    extra: dict[str, Any] = {}  # for the chat template, such as tool_calls


class Chat(Record):
    messages: tuple[Message, ...]
    tools: tuple[dict[str, Any], ...] = ()
    template_options: dict[str, Any] = {}  # TRL's chat_template_kwargs
    # How many of the messages are the prompt, which has no labels if a completion follows it.
    num_asked: int = 0
    assistant_only: bool = False  # whether only the assistant's turns have labels

    @property
    def awaits_answer(self) -> bool:
        return self.num_asked == len(self.messages)


class Completion(Record):
    """Two texts that are joined as they are. Only the second has labels."""

    prompt: str
    completion: str


class Tokens(Record):
    ids: tuple[int, ...]
    labels: tuple[int, ...] | None = None  # as Hugging Face takes them: not shifted, and -100 for none
    starts: tuple[int, ...] = ()  # in a packed row, where each document after the first begins


class Illustrated(Record):
    """A prompt whose text has a `PICTURE_MARK` for each of its pictures."""

    prompt: str | Chat | Completion | Tokens  # tokens have no marks, and so always a problem
    pictures: tuple[str, ...]  # JPEG files, in base64
    problem: str | None = None  # why they cannot be read, which matters only to a model that takes them


Prompt = str | tuple[Message, ...] | Chat | Completion | Tokens | Illustrated


def with_texts(prompt: str | Chat | Completion, change: Callable[[str], str]) -> str | Chat | Completion:
    """A copy with each text changed, in order."""
    if isinstance(prompt, str):
        return change(prompt)
    if isinstance(prompt, Completion):
        return Completion(prompt=change(prompt.prompt), completion=change(prompt.completion))
    return prompt.but(messages=tuple(turn.but(content=change(turn.content)) for turn in prompt.messages))


def without_marks(prompt: Prompt) -> Prompt:
    if not isinstance(prompt, str | Chat | Completion):
        return prompt
    return with_texts(prompt, lambda text: text.replace(PICTURE_MARK, " "))


def given_tokens(prompt: Prompt | None) -> Tokens | None:
    inner = prompt.prompt if isinstance(prompt, Illustrated) else prompt
    return inner if isinstance(inner, Tokens) else None


def is_packed(prompt: Prompt | None) -> bool:
    tokens = given_tokens(prompt)
    return bool(tokens and tokens.starts)


class Origin(Record):
    """The file that prompts were drawn from."""

    file: str
    num_rows: int
    num_read: int
    num_empty: int  # among those that were read
    columns: tuple[str, ...]
    unread_columns: tuple[str, ...]
    places: tuple[str, ...]  # of each prompt that was drawn
    split: str | None = None  # of a folder that has several


class BatchSize(Record):
    """What a model's tokenizer makes of the prompts."""

    num_prompts: int  # the user's
    num_fillers: int
    num_tokens: int
    num_labels: int
    longest_row: int
    num_cut: int
    cut_to: int
    remarks: tuple[str, ...]
