"""Megatron-LM's flags while they are sorted into options and those that are set aside."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from runners.backends.rules.file_options import whole_number
from runners.errors import UsageError


@dataclass(frozen=True)
class Flag:
    """One flag of the file, with its value."""

    name: str  # as the file spells it
    value: Any
    is_conditional: bool = False
    written: str | None = None  # the flag with its value in the file, if `value` was derived from that

    def __str__(self) -> str:
        if self.written or self.value is True:
            return self.written or self.name
        values = self.value if isinstance(self.value, list) else [self.value]
        return " ".join([self.name, *map(str, values)])

    def with_value(self, value: Any) -> "Flag":
        return replace(self, value=value, written=str(self))

    def settled_value(self) -> Any:
        if "$" in str(self):
            raise UsageError(
                f"{self} has a variable that the file does not set to one plain value. Write the value out."
            )
        if self.is_conditional:
            raise UsageError(
                f"{self} depends on a condition, and the script is not run. Move it out, or remove it."
            )
        return self.value

    def require_switch(self) -> bool:
        if not isinstance(self.settled_value(), bool):
            raise UsageError(f"{self.name} takes no value, not {self.value!r}.")
        return self.value

    def count(self) -> int:
        return whole_number(self.name, self.settled_value())


@dataclass
class ParsedFlags:
    inline: Mapping[str, Any]  # the backend file's own options
    entries: dict[str, Flag] = field(default_factory=dict)  # by megatron-core's name
    unused: dict[str, Flag] = field(default_factory=dict)  # those set aside, by Megatron-LM's name
    set_aside: dict[str, str] = field(default_factory=dict)
    replaced: list[str] = field(default_factory=list)  # the fields that the inline options give too
    objections: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def put_aside(self, *names: str, reason: str) -> None:
        for name in names:
            if entry := self.entries.pop(name, None):
                self.set_aside[entry.name] = reason

    def give_way_to_inline(self) -> None:
        self.replaced = [name for name in self.entries if name in self.inline]
        self.put_aside(*self.replaced, reason="`options` replaces it")

    def value(self, name: str, default: Any = None) -> Any:
        """The option's inline value if it has one, and else the file's."""
        value = self.inline.get(name, self.entries[name].value if name in self.entries else None)
        return default if value is None else value
