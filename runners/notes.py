"""Notes: sentences that a report shows beside the verdicts, each with a kind that says where it goes."""

from enum import StrEnum
from typing import Any, Self

from pydantic_core import core_schema


class NoteKind(StrEnum):
    REMARK = "remark"  # shown only among the notes
    NOT_WITNESSED = "not_witnessed"  # a setting was not seen to take effect; "Not measured" counts such cells
    NOT_TESTED = "not_tested"  # something was left out, or judged less strictly; "Not measured" quotes it


class Note(str):
    """A sentence with a kind. A plain string serves as a remark.

    The kind passes through a record only in a field of this type.
    """

    kind: NoteKind

    def __new__(cls, text: str, kind: NoteKind = NoteKind.REMARK) -> Self:
        note = super().__new__(cls, text)
        note.kind = kind
        return note

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: Any) -> core_schema.CoreSchema:
        """In JSON a note is the pair [text, kind]."""
        as_pair = core_schema.plain_serializer_function_ser_schema(lambda note: [str(note), kind_of(note)])
        return core_schema.no_info_plain_validator_function(_as_note, serialization=as_pair)


def _as_note(value: str | list[str]) -> Note:
    if isinstance(value, str):
        return Note(value, kind_of(value))
    text, kind = value
    return Note(text, NoteKind(kind))


def kind_of(note: str) -> NoteKind:
    return note.kind if isinstance(note, Note) else NoteKind.REMARK


def not_tested(text: str) -> Note:
    """A note that narrows what a pass says."""
    return Note(text, NoteKind.NOT_TESTED)


def not_witnessed(where: str, what: str, since: str = "") -> Note:
    """A note that the settings `what` were not seen to take effect on the backend `where`."""
    if since:
        where = f"{where}, since {since}"
    return Note(f"Not witnessed on {where}: {what}.", NoteKind.NOT_WITNESSED)
