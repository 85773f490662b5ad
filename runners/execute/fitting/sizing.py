"""Estimates of what a cell needs, made from its traits before it is launched."""

import math
from collections import Counter

from runners.backends.spec import spec_of
from runners.cell import USUAL_MICROBATCHES, Cell
from runners.declared.check_specs import CHECK_SPECS
from runners.declared.kernels import kernel_packages
from runners.declared.phases import FORWARD, Kind
from runners.declared.runs import SAMPLER
from runners.jobs.footprint import FOOTPRINT, is_large, tokens_in_a_pass

_GIB = 1 << 30
PROCESS_BYTES = _GIB // 8  # the memory that a forked job does not share with its parent
CUDA_PROCESS_BYTES = _GIB  # a process's CUDA context and libraries, on the GPU and again on the host


def num_tokens(cell: Cell) -> int:
    generates = any(CHECK_SPECS[check].generates for check in cell.runnable)
    return _input_tokens(cell) + (8 * (cell.new_tokens + 64) if generates else 0)


def _input_tokens(cell: Cell) -> int:
    spec = cell.input
    if spec.size:
        return spec.size.num_tokens
    if spec.prompts:
        # About three characters to a token, and the chat template around each.
        return max(400, sum(40 + len(str(prompt)) // 3 for prompt in spec.prompts[: spec.batch_size]))
    return (spec.batch_size or 1) * (spec.length or 1) + (spec.long_row or 0)


def _recorded_activations(cell: Cell) -> int:
    traits = cell.model.traits
    return num_tokens(cell) * (traits.vocab_size + 2 * traits.num_layers * traits.hidden_size)


def _longest_row(cell: Cell) -> int:
    return cell.input.size.longest_row if cell.input.size else cell.input.length or 128


def _sizes(cell: Cell) -> dict[str, int]:
    return {name: math.prod(shape) for name, shape in cell.model.traits.parameters.shapes.items()}


def _num_trained(cell: Cell) -> int:
    sizes = _sizes(cell)
    return sum(sizes[name] for name in cell.model.traits.parameters.trained) if cell.num_steps else 0


def _mlp_width(cell: Cell) -> int:
    traits = cell.model.traits
    if not traits.mlp_sizes:  # a script's own model
        return 4 * traits.hidden_size
    return max(traits.mlp_sizes[0], traits.mlp_sizes[-1] * traits.experts_per_token)


def _activations_of_a_layer(cell: Cell) -> int:
    """How many numbers autograd saves for each token."""
    return 10 * cell.model.traits.hidden_size + 4 * _mlp_width(cell)


def _forward_peak(cell: Cell, tokens: int, size: int, score_bytes: int, logit_bytes: int) -> int:
    """Without gradients nothing is saved, so attention, the MLP and the head each have the memory in turn."""
    traits = cell.model.traits
    attention = size * tokens * 9 * traits.hidden_size + score_bytes
    return max(attention, size * tokens * (4 * traits.hidden_size + 3 * _mlp_width(cell)), logit_bytes)


def _kept_bytes(cell: Cell, number_bytes: int, layers: bool = True, logits: bool = True) -> int:
    """What a job records or assembles goes to disk beyond a budget."""
    traits = cell.model.traits
    of_a_token = logits * traits.vocab_size + layers * 2 * traits.num_layers * traits.hidden_size
    return min(FOOTPRINT.kept_bytes, number_bytes * (num_tokens(cell) * of_a_token + 2 * _num_trained(cell)))


def reference_bytes(cell: Cell) -> int:
    """The peak of the job that makes the reference, or of the judge if that makes one too."""
    traits, length, trains = cell.model.traits, _longest_row(cell), bool(cell.num_steps)
    in_a_pass = max(4 * length, tokens_in_a_pass(cell)) if trains else 2048
    tokens = min(num_tokens(cell), max(length, min(in_a_pass, 2048)))
    is_long = length > FOOTPRINT.whole_attention_length
    scores = FOOTPRINT.scores_at_once if is_long else traits.num_heads * length * tokens
    logits = min(tokens * traits.vocab_size, FOOTPRINT.logits_at_once)
    if not trains:
        # The truth's pass has only its own recordings beside it. The floor's are added afterwards.
        passing = _kept_bytes(cell, 8) + _forward_peak(cell, tokens, 8, 16 * scores, 16 * logits)
        return PROCESS_BYTES + _reference_weights(cell) + max(passing, _kept_bytes(cell, 16))
    of_a_layer = tokens * _activations_of_a_layer(cell) + (0 if is_long else scores)
    num_saved = 1 if is_large(cell) else traits.num_layers
    # Attention in parts keeps every layer's keys and values for the backward pass.
    keys = 2 * tokens * traits.num_layers * traits.num_kv_heads * traits.head_size if is_long else 0
    activations = 8 * (keys + num_saved * of_a_layer + max(3 * scores, 4 * logits))
    # A tensor too small to spill stays in memory, in each of its copies.
    small = sum(size for size in _sizes(cell).values() if 4 * size < FOOTPRINT.least_spilled_bytes)
    unspilled = _spilled_bytes_of_a_parameter(cell) * min(small, _num_trained(cell))
    return PROCESS_BYTES + _reference_weights(cell) + activations + _kept_bytes(cell, 16) + unspilled


def _spilled_bytes_of_a_parameter(cell: Cell) -> int:
    """The truth's gradient, twice while it is saved; and the judge's masters, gradients and moments."""
    return 16 + 48 * cell.needs_update + 40 * cell.saves_and_reloads


def _reference_weights(cell: Cell) -> int:
    size, sizes = cell.dtype.num_bytes, _sizes(cell)
    if not is_large(cell):
        # The truth's and the floor's. A gradient joins its sum at once, unless that sum is in 16 bits.
        gradients = size * _num_trained(cell) + 24 * min(max(sizes.values(), default=0), _num_trained(cell))
        return (8 + size) * sum(sizes.values()) + gradients
    blocks, parameters = Counter[object](), cell.model.traits.parameters
    for name, count in sizes.items():
        blocks[name if parameters[name].layer is None else parameters[name].layer] += count
    # Going forward, one block is loaded. Going back, one weight is, with its gradient.
    largest = max(sizes.values())
    return max(8 * max(blocks.values()) + size * largest, 16 * largest if cell.num_steps else 0)


def launches(cell: Cell) -> list[Cell]:
    """The cell in each layout that its ranks start in, one after the other, and then its sampler."""
    reloading = cell.reloads[:1] if cell.saves_and_reloads else ()
    samplers = [cell.sampler_cell] if cell.sampler and cell.checks_that_need(SAMPLER) else []
    return [cell, *(cell.but(layout=reload.layout) for reload in reloading), *samplers]


def all_ranks_bytes(cell: Cell) -> int:
    return max(map(launch_bytes, launches(cell)))


def launch_bytes(cell: Cell) -> int:
    """Of all ranks in the cell's own layout."""
    traits, layout, size, spec = cell.model.traits, cell.layout, cell.dtype.num_bytes, spec_of(cell.backend)
    # The first and the last stage each hold a tied embedding.
    tied = traits.vocab_size * traits.hidden_size if traits.tied and layout.pp > 1 else 0
    trained = _num_trained(cell)
    if trained and not cell.model.adapter:
        trained += tied
    model = size * (sum(_sizes(cell).values()) + tied) + spec.training_bytes(cell) * trained
    # A gradient is copied while it is read, and an optimizer has a temporary of the same size.
    passing = 4 * max(_sizes(cell).values(), default=0) * layout.pp if trained else 0
    share = layout.dp * (cell.input.microbatches or USUAL_MICROBATCHES)
    tokens = max(_longest_row(cell), num_tokens(cell) // share)
    scores = traits.num_heads * _longest_row(cell) * tokens * spec.holds_attention_scores(cell)
    logits = tokens * traits.vocab_size
    if trained:
        of_a_layer = size * tokens * _activations_of_a_layer(cell) + 4 * scores
        activations = traits.num_layers * of_a_layer + 8 * scores + 12 * logits
    else:
        # The loss takes 16-bit logits to fp32 first.
        activations = _forward_peak(cell, tokens, size, 10 * scores, (8 + size if size < 4 else 8) * logits)
    # Logits beyond the budget go straight to disk, and use none of it.
    keeps_logits = size * logits <= FOOTPRINT.kept_bytes * layout.tp * layout.cp
    keeps_layers = Kind.LAYER in cell.recorded.get(FORWARD, ())
    each_rank = PROCESS_BYTES + _kept_bytes(cell, 4, keeps_layers, keeps_logits)
    return (
        layout.num_ranks * each_rank
        + spec.copies_of_model(layout) * (model + passing)
        + layout.dp * activations
    )


def disk_bytes(cell: Cell) -> int:
    copies, trained = cell.layout.dp * cell.layout.cp, _num_trained(cell)
    # Each step records a gradient and a master, and under ZeRO a mask for each.
    steps = cell.num_steps + 2 * cell.recipe.num_continued_steps * cell.saves_and_reloads
    recorded = (8 + 10 * steps) * copies if cell.needs_update else 4 * copies
    spilled = _spilled_bytes_of_a_parameter(cell)
    saved = (20 + 8 * copies) * cell.model.traits.num_parameters * cell.saves_and_reloads
    if cell.checks_that_need(SAMPLER):  # each update's weights are recorded, and then written as a checkpoint
        saved += cell.updates * (copies + 1) * cell.dtype.num_bytes * cell.model.traits.num_parameters
    idle = min(FOOTPRINT.idle_bytes, 16 * trained)  # freed files, which wait to be used again
    return (spilled + max(0, recorded - 8)) * trained + idle + saved + 24 * _recorded_activations(cell)


def default_timeout(cell: Cell) -> float:
    """A generous limit in seconds, since it only has to catch hangs.

    It allows for CPUs with no 16-bit instructions, where such products run at about a gigaflop.
    """
    passes = 3 * (cell.num_steps + 2) if cell.num_steps else 1
    passes *= 3 if cell.dtype.num_bytes < 4 else 1  # a near miss runs the floor several times
    traits = cell.model.traits
    scores = traits.num_layers * traits.num_heads * _longest_row(cell)  # of attention, for each token
    operations = 2 * passes * num_tokens(cell) * (traits.num_parameters + 64 * scores)
    # A server has its own limit, to start and for each round of answers, which should be the one to strike.
    servers = sum(launched.backend.server_timeout for launched in launches(cell) if launched.backend.serve)
    rounds = 1 + cell.updates if cell.sampler else 1
    # A launch command's tokens, and its own model's vocabulary, are not known before it has run.
    least = 1200 if cell.backend.fit else 300
    if kernel_packages(cell.backend.packages):  # Triton's interpreter takes a millisecond for each program
        least = 3600
    return least + 30 * cell.layout.num_ranks + rounds * operations / 3e8 + (1 + rounds) * servers


def relative_cost(cell: Cell) -> float:
    """About the CPU seconds of a cell: good enough to balance shards."""
    if not cell.runnable:
        return 0.0
    passes = 1 + 3 * (cell.num_steps + 2 * cell.saves_and_reloads)
    return passes * (
        0.05 * (1 + cell.layout.num_ranks) + cell.model.traits.num_parameters * num_tokens(cell) / 1e10
    )


def at_depth(cell: Cell, depth: int) -> Cell:
    """The cell with only its first blocks, as far as these estimates look."""
    traits = cell.model.traits
    kept = {name: held for name, held in traits.parameters.parameters.items() if (held.layer or 0) < depth}
    parameters = traits.parameters.but(parameters=kept)
    count = sum(math.prod(parameter.shape) for parameter in kept.values())
    traits = traits.but(num_layers=depth, num_parameters=count, parameters=parameters)
    return cell.but(model=cell.model.but(traits=traits))
