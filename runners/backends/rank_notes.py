"""What a rank has to say beyond its tensors."""

from dataclasses import dataclass, field


@dataclass
class RankNotes:
    used_hooks: set[str] = field(default_factory=set)
    notes: list[str] = field(default_factory=list)
    objections: dict[str, str] = field(default_factory=dict)  # where: what

    def note(self, text: str) -> None:
        """For the report."""
        self.notes.append(text)

    def object_to(self, where: str, what: str) -> None:
        """Fails `weights`, or the cell's first check: what was loaded is not the model."""
        self.objections.setdefault(where, what)
