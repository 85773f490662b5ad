"""Estimates of what a cell needs, made from its traits before it is launched."""

from runners.backends.spec import spec_of
from runners.cell import Cell
from runners.check_specs import CHECK_SPECS
from runners.judge.streaming import streams_reference

_GIB = 1 << 30
_PROCESS_BYTES = _GIB // 4  # the memory that a forked job does not share with its parent
CUDA_PROCESS_BYTES = _GIB  # a process's CUDA context and libraries, on the GPU and again on the host


def num_tokens(cell: Cell) -> int:
    generates = any(CHECK_SPECS[check].generates for check in cell.runnable)
    return _input_tokens(cell) + generates * 8 * (cell.new_tokens + 16)


def _input_tokens(cell: Cell) -> int:
    spec = cell.input
    if spec.size:
        return spec.size.num_tokens
    if spec.prompts:
        # About three characters to a token, and the chat template around each.
        return max(400, sum(40 + len(str(prompt)) // 3 for prompt in spec.prompts[: spec.batch_size]))
    return (spec.batch_size or 1) * (spec.length or 1)


def _recorded_activations(cell: Cell) -> int:
    traits = cell.model.traits
    return num_tokens(cell) * (traits.vocab_size + 2 * traits.num_layers * traits.hidden_size)


def _attention_scores(cell: Cell) -> int:
    """How many scores eager attention holds at once: those of every layer in training, else of one."""
    traits, size = cell.model.traits, cell.input.size
    length = size.longest_row if size else cell.input.length or 128
    return (
        3
        * traits.num_heads
        * length
        * min(num_tokens(cell), max(length, 2048))
        * (traits.num_layers if cell.num_steps else 1)
    )


def reference_bytes(cell: Cell) -> int:
    traits = cell.model.traits
    if streams_reference(cell):
        weights = 12 * traits.vocab_size * traits.hidden_size
    else:
        # The bytes for each parameter cover the fp64 model and the floor's. Training adds gradients, Adam's
        # two moments and the results of the truth that are kept.
        weights = traits.num_parameters * (76 if cell.num_steps else 16)
    return _PROCESS_BYTES + weights + 40 * _recorded_activations(cell) + 8 * _attention_scores(cell)


def all_ranks_bytes(cell: Cell) -> int:
    layout, size = cell.layout, cell.dtype.num_bytes
    # Training adds gradients, masters, two moments and the copies that are recorded.
    each_parameter = 3 * size + 24 if cell.num_steps else size
    copies = spec_of(cell.backend).copies_of_model(layout)
    activations = 8 * _recorded_activations(cell) * layout.tp + 4 * _attention_scores(cell) * layout.dp
    return (
        layout.num_ranks * _PROCESS_BYTES
        + copies * each_parameter * cell.model.traits.num_parameters
        + activations
    )


def disk_bytes(cell: Cell) -> int:
    copies = cell.layout.dp * cell.layout.cp
    # Each step records a gradient and a master, and under ZeRO a mask for each.
    steps = cell.num_steps + 2 * cell.recipe.num_continued_steps * cell.saves_and_reloads
    each_parameter = (8 + (8 + 10 * steps) * copies if steps else 0) + (
        20 + 8 * copies if cell.saves_and_reloads else 0
    )
    return each_parameter * cell.model.traits.num_parameters + 16 * _recorded_activations(cell)


def default_timeout(cell: Cell) -> float:
    """A generous limit in seconds, since it only has to catch hangs.

    It allows for CPUs with no 16-bit instructions, where such products run at about a gigaflop.
    """
    passes = 3 * (cell.num_steps + 2) if cell.num_steps else 1
    operations = (
        2 * passes * (cell.model.traits.num_parameters * num_tokens(cell) + 64 * _attention_scores(cell))
    )
    return 300 + 30 * cell.layout.num_ranks + operations / 3e8


def relative_cost(cell: Cell) -> float:
    """About the CPU seconds of a cell: good enough to balance shards."""
    if not cell.runnable:
        return 0.0
    passes = 1 + 3 * (cell.num_steps + 2 * cell.saves_and_reloads)
    return passes * (
        0.05 * (1 + cell.layout.num_ranks) + cell.model.traits.num_parameters * num_tokens(cell) / 1e10
    )
