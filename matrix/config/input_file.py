"""An input's settings, from a file in `input/` or straight from a data set."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from matrix.config.catalog import beside
from matrix.config.data.sample import read_sample
from matrix.config.yaml_file import load_fields, load_yaml_data
from runners.cell import Input
from runners.errors import UsageError
from runners.prompts import USUAL_PROMPTS
from runners.records import Record
from runners.schema import Names, validate

_DOCUMENTS_IN_A_PACKED_ROW = 3
_SETTINGS = {"prompts", "file", "batch_size"}


class _DataKeys(Record):
    file: str | None = None
    column: Names = None


@dataclass(frozen=True)
class InputFile:
    spec: Input
    data: Path | None = None
    column: Sequence[str] = ()

    def drawn(self, seed: int, column: Sequence[str] | None, **sizes: int | None) -> Input:
        """With the command line's settings, and a sample of its data set."""
        spec = self.spec.but(**{key: value for key, value in sizes.items() if value})
        if spec.length == 1:
            raise UsageError("A row of one token has nothing to predict. Set length to 2 or more.")
        if not self.data:
            return spec
        size = spec.batch_size or USUAL_PROMPTS
        if spec.rows == "packed":
            size = max(USUAL_PROMPTS, _DOCUMENTS_IN_A_PACKED_ROW * (spec.batch_size or 0))
        prompts, origin = read_sample(self.data, size, seed, column or self.column)
        return spec.but(prompts=(*spec.prompts, *prompts), origin=origin)


def from_path(name: str) -> InputFile:
    path = Path(name).expanduser()
    if path.is_dir():
        files = sorted(str(file) for file in path.rglob("*") if file.suffix in (".parquet", ".jsonl", ".csv"))
        raise UsageError(
            f"{path} is a folder. Give one file of it{f', such as {files[0]}' if files else ''}."
        )
    if not path.is_file():
        raise UsageError(
            f"Cannot read {path}: {'it is not a plain file' if path.exists() else 'No such file'}."
        )
    is_yaml = path.suffix.lower() in (".yaml", ".yml")
    if is_yaml and isinstance(value := load_yaml_data(path), dict) and value.keys() & _SETTINGS:
        return from_config(name, path)
    return InputFile(Input(name=name), path)


def from_config(name: str, path: Path) -> InputFile:
    fields = load_fields(path)
    if isinstance(fields.get("prompts"), str):
        fields["prompts"] = [fields["prompts"]]
    keys = validate(
        _DataKeys, {key: fields.pop(key) for key in _DataKeys.model_fields if key in fields}, path
    )
    spec = validate(Input, {**fields, "name": name}, path).but(origin=None, size=None)
    if not (spec.prompts or keys.file or (spec.batch_size and spec.length)):
        raise UsageError(f"{path}: give `prompts` or a `file` of them; or `batch_size` and `length`.")
    return InputFile(spec, beside(path, keys.file) if keys.file else None, keys.column or ())
