"""Checks loaded data against a record type, with an error that a person can act on."""

import typing
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ValidationError

from runners.errors import UsageError, unknown

_Model = TypeVar("_Model", bound=BaseModel)


def as_list(value: Any) -> Any:
    return value if value is None or isinstance(value, list | tuple) else [value]


def _as_names(value: Any) -> Any:
    """One name or many; without stray spaces or repeats."""
    if value is None:
        return None
    names = as_list(value)
    for name in names:
        if not isinstance(name, str) or not name.strip():
            raise ValueError(f"{name!r} is not a name; put it in quotes if it is meant as one")
    return tuple(dict.fromkeys(name.strip() for name in names))


Names = Annotated[tuple[str, ...] | None, BeforeValidator(_as_names)]


def validate(schema: type[_Model], data: Any, origin: object) -> _Model:
    try:
        return schema.model_validate(data)
    except ValidationError as error:
        # A misspelt key is reported both as unknown and as missing. The unknown key is the more useful error.
        problem = min(error.errors(), key=lambda found: found["type"] != "extra_forbidden")
        raise UsageError(f"{origin}: {_explain(schema, problem)}") from None


def _explain(schema: type[BaseModel], problem: Any) -> str:
    path = [part for part in problem["loc"] if isinstance(part, int) or "[" not in part]
    place = ".".join(map(str, path))
    if problem["type"] == "extra_forbidden":
        inside = f"(in {'.'.join(map(str, path[:-1]))})" if path[:-1] else ""
        return str(unknown("key", str(path[-1]), _keys_at(schema, path[:-1]), inside))
    if problem["type"] == "missing":
        return f"{place} is missing."
    if problem["type"] == "literal_error":
        choices = problem["ctx"]["expected"].replace(" or ", ", ").replace("'", "").split(", ")
        return str(unknown(f"{place} value", str(problem["input"]), choices))
    if problem["type"] == "value_error":
        return f"{place}: {problem['ctx']['error']}."
    wanted = problem["msg"].removeprefix("Input ")
    return f"{place or 'the file'}: {wanted}, not {str(problem['input'])[:60]!r}."


def _keys_at(schema: type[BaseModel], path: list[Any]) -> list[str]:
    for part in path:
        if part in schema.model_fields:
            schema = _record_in(schema.model_fields[part].annotation) or schema
    return [field.alias or name for name, field in schema.model_fields.items()]


def _record_in(annotation: Any) -> type[BaseModel] | None:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(_record_in, typing.get_args(annotation))), None)
