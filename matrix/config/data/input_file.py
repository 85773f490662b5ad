"""An input's settings, from a file in `input/` or straight from a data set."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from matrix.config.data.indexed import is_prefix
from matrix.config.data.sample import read_sample
from matrix.config.files.paths import beside
from matrix.config.files.yaml_file import load_fields, load_yaml_data
from runners.base.records import Record
from runners.base.schema import Names, validate
from runners.cell import Input
from runners.declared.prompts import USUAL_PROMPTS, Chat, Illustrated, Prompt, is_packed
from runners.errors import UsageError

_DOCUMENTS_IN_A_PACKED_ROW = 3
_SETTINGS = {"prompts", "file", "batch_size"}


class _DataKeys(Record):
    file: str | None = None
    column: Names = None
    assistant_only_loss: bool = False


@dataclass(frozen=True)
class InputFile:
    spec: Input
    data: Path | None = None
    column: Sequence[str] = ()
    assistant_only: bool = False

    def drawn(self, seed: int, column: Sequence[str] | None, **sizes: int | None) -> Input:
        """The input with the command line's sizes, and with a sample of its data set as prompts."""
        spec = self.spec.but(**{key: value for key, value in sizes.items() if value})
        if spec.length == 1:
            raise UsageError("A row of one token has nothing to predict. Set length to 2 or more.")
        if self.data:
            size = spec.batch_size or USUAL_PROMPTS
            if spec.rows == "packed":
                size = max(USUAL_PROMPTS, _DOCUMENTS_IN_A_PACKED_ROW * (spec.batch_size or 0))
            prompts, origin = read_sample(self.data, size, seed, column or self.column)
            if self.assistant_only:
                prompts = tuple(map(_assistant_only, prompts))
            has_pictures = any(isinstance(prompt, Illustrated) for prompt in prompts)
            spec = spec.but(prompts=(*spec.prompts, *prompts), origin=origin, pictures=has_pictures)
        return spec.but(rows="packed") if any(map(is_packed, spec.prompts)) else spec


def _assistant_only(prompt: Prompt) -> Prompt:
    if isinstance(prompt, Illustrated):
        return prompt.but(prompt=_assistant_only(prompt.prompt))
    return prompt.but(assistant_only=True) if isinstance(prompt, Chat) else prompt


def from_path(name: str) -> InputFile:
    path = Path(name).expanduser()
    if not (path.is_file() or path.is_dir() or is_prefix(path)):
        raise UsageError(f"Cannot read {path}: {'not a plain file' if path.exists() else 'No such file'}.")
    if path.is_file() and path.suffix.lower() in (".yaml", ".yml"):
        content = load_yaml_data(path)
        if isinstance(content, dict) and content.keys() & _SETTINGS:
            return from_config(name, path)
    return InputFile(Input(name=name), path)


def from_config(name: str, path: Path) -> InputFile:
    fields = load_fields(path)
    if isinstance(fields.get("prompts"), str):
        fields["prompts"] = [fields["prompts"]]
    _check_prompts(fields.get("prompts"), path)
    data_keys = {key: fields.pop(key) for key in _DataKeys.model_fields if key in fields}
    keys = validate(_DataKeys, data_keys, path)
    spec = validate(Input, {**fields, "name": name}, path).but(origin=None, size=None)
    if not (spec.prompts or keys.file or (spec.batch_size and spec.length)):
        raise UsageError(f"{path}: give `prompts` or a `file` of them; or `batch_size` and `length`.")
    if spec.pictures and (spec.prompts or keys.file):
        raise UsageError(f"{path}: `pictures` are drawn for random tokens. A `file` brings its own.")
    data = beside(path, keys.file) if keys.file else None
    return InputFile(spec, data, keys.column or (), keys.assistant_only_loss)


def _check_prompts(prompts: object, path: Path) -> None:
    """Refuses a bad prompt without quoting it, as the usual message for a bad value would."""
    try:
        TypeAdapter(tuple[Prompt, ...]).validate_python(prompts or ())
    except ValidationError as error:
        place = error.errors()[0]["loc"]
        which = f"prompt {int(place[0]) + 1}" if place else "prompts"
        raise UsageError(
            f"{path}, {which}: give a text in quotes, or a list of messages with a role and a content."
        ) from None
