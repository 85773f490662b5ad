"""The ways of making a cell smaller, each as a change to its command line."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from matrix.config.backend.vary import DEFAULTS, JOINT, split_row
from matrix.planning.rerun import as_typed
from reports.formats.shrunk import Need
from runners.backends.spec import spec_of
from runners.base.dotted import flattened
from runners.cell import USUAL_MICROBATCHES, Cell
from runners.declared.check_specs import CHECK_SPECS, IDENTICAL
from runners.layout import NEEDS, Layout


@dataclass(frozen=True)
class Cut:
    """One way of making a cell smaller: the settings to change, and the options or patches to leave out."""

    name: str
    settings: Mapping[str, str] = field(default_factory=dict)
    without: Sequence[str] = ()
    need: Need | None = None


def cuts(cell: Cell) -> Iterator[Cut]:
    """The cuts that apply to the cell. Those that save the most time come first."""
    if not cell.model.miniature:
        yield Cut("a miniature", {"miniature": "true"}, need=Need("the real weights"))
    yield from _layout(cell.layout)
    yield from _options(cell)
    backend = cell.backend
    for patch in (*backend.patches.before_build, *backend.patches.after_build):
        # What a patch installed is never called without it.
        yield Cut(f"without {patch}", without=(patch, *backend.must_call), need=Need(f"the patch {patch}"))
    if cell.dtype.name != "fp32":
        yield Cut("in fp32", {"dtype": "fp32"}, need=Need(cell.dtype.name))
    if cell.wants(IDENTICAL) and len(cell.runnable) > 2:
        for check in cell.runnable[:-1]:
            yield Cut(f"only {check}", {"checks": as_typed((check,))})
    yield from _fewer("depth", cell.model.traits.num_layers, nouns=("layer", "layers"))
    yield from _fewer("steps", cell.num_steps, nouns=("step", "steps"))
    if any(CHECK_SPECS[check].generates for check in cell.runnable):
        yield from _fewer("new_tokens", cell.new_tokens)
    if cell.sampler:
        yield from _fewer("updates", cell.updates, nouns=("update", "updates"))
    if not spec_of(cell.backend).runs_itself:
        yield from _input(cell)


def _layout(layout: Layout) -> Iterator[Cut]:
    for part in layout.parts:
        gone = [part, *(other for other, needed in NEEDS.items() if needed == part)]
        smaller = layout.but(**{name: getattr(Layout(), name) for name in gone})
        if smaller.dp * smaller.cp == 1:
            smaller = smaller.but(zero=0)
        yield Cut(f"without {part}", {"layout": smaller.name}, need=Need(part))
    for part, word in zip(layout.parts, layout.words, strict=True):
        for size in range(1 if part == "zero" else 2, min(getattr(layout, part), 5)):
            yield Cut(f"at {part}{size}", {"layout": layout.but(**{part: size}).name}, need=Need(word, part))


def _options(cell: Cell) -> Iterator[Cut]:
    file, words = split_row(cell.backend.name)
    # Taking from one side what both have would make a difference of its own. `without` acts on both.
    shared = split_row(cell.twin.backend.name)[1] if cell.twin else []
    for word in words:
        if cell.backend.varied and word not in shared:
            others = [other for other in words if other != word]
            yield Cut(f"without {word}", {"backend": JOINT.join([file, *(others or [DEFAULTS])])})
    options = dict(flattened(cell.backend.options))
    for group in _halves(list(options)):
        need = Need(f"the option {group[0]}") if len(group) == 1 else None
        yield Cut(f"without {', '.join(group)}", without=group, need=need)


def _halves(names: list[str]) -> Iterator[list[str]]:
    """All the names, then ever smaller groups, so that a long file of options needs no run for each."""
    groups = [names] if names else []
    for group in groups:
        yield group
        if len(group) > 1:
            groups += [group[: len(group) // 2], group[len(group) // 2 :]]


def _input(cell: Cell) -> Iterator[Cut]:
    spec = cell.input
    if spec.prompts:
        yield Cut("on random tokens", {"input": "random"}, need=Need("these prompts"))
    elif spec.pictures:
        yield Cut("without pictures", {"input": "random"}, need=Need("pictures"))
    elif spec.rows != "full":
        sizes = {"batch_size": str(spec.batch_size), "length": str(spec.length)}
        need = {"padded": "padding", "packed": "packing"}[spec.rows]
        yield Cut(f"without {need}", {"input": "random", **sizes}, need=Need(need))
    most = (spec.batch_size or USUAL_MICROBATCHES * cell.layout.dp) // cell.layout.dp
    microbatches = spec.microbatches or min(USUAL_MICROBATCHES, most)
    yield from _fewer("microbatches", microbatches, nouns=("microbatch", "microbatches"))
    yield from _fewer("batch_size", spec.batch_size or len(spec.prompts), cell.layout.dp * microbatches)
    yield from _fewer("length", spec.length or 0, 4)


def _fewer(key: str, count: int, lowest: int = 1, nouns: tuple[str, str] | None = None) -> Iterator[Cut]:
    """Cuts of a count, smallest first. `nouns`, singular and plural, are for one that the summary names."""
    size = lowest
    while size < count:
        need = None
        if nouns:
            need = Need(f"more than {size} {nouns[1]}" if size > 1 else f"more than one {nouns[0]}", key)
        yield Cut(f"{key}={size}", {key: str(size)}, need=need)
        size *= 2
