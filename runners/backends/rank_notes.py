"""What a rank reports besides tensors: the user's hooks that it used, notes, and problems that it found."""

from dataclasses import dataclass, field


@dataclass
class RankNotes:
    used_hooks: set[str] = field(default_factory=set)
    notes: list[str] = field(default_factory=list)
    objections: dict[str, str] = field(default_factory=dict)  # the reason for each place that is wrong
    doubts: list[str] = field(default_factory=list)  # why it may be another model; `weights` is `unjudged`
    awaited_options: dict[str, str] = field(default_factory=dict)  # the error for each, if no rank reads it
    read_options: set[str] = field(default_factory=set)
    idle_options: dict[str, str] = field(default_factory=dict)  # the reason for each, of an `options_file`
    fusions: list[str] = field(default_factory=list)  # those that are turned on
    called_kernels: set[str] = field(default_factory=set)

    @property
    def unread_options(self) -> dict[str, str]:
        return {name: error for name, error in self.awaited_options.items() if name not in self.read_options}

    def note(self, text: str) -> None:
        """Add a note that is shown in the report and does not affect the verdict."""
        self.notes.append(text)

    def object_to(self, where: str, what: str) -> None:
        """Record that what was loaded is not the expected model.

        This fails the first check that the cell runs, which is normally `weights`.
        """
        self.objections.setdefault(where, what)
