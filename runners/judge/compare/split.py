"""Checks that weights are really split as the layout says.

A backend that ignored the layout would still compute the right numbers, so comparing values cannot show it.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping

from runners.judge.assemble import RankPieces
from runners.judge.findings import Finding, broken, contradiction
from runners.layout import Layout
from runners.parameters import Role
from runners.traits import Traits


class SplitCheck:
    def __init__(self, traits: Traits, layout: Layout, is_sharded: bool = False) -> None:
        """`is_sharded`: the replicas share out the weights, as a script's may whatever the layout says."""
        self._is_sharded = is_sharded
        self._traits = traits
        self._layout = layout
        self._layers: dict[int, set[int]] = defaultdict(set)  # by rank
        self._fewest_copies = math.inf  # of any block's matrix
        self._is_flattened = False

    def parameter(self, name: str, pieces: RankPieces, copies: int) -> Iterator[Finding]:
        """Fail a block's matrix that is not split enough. At most `copies` ranks hold one of its elements."""
        parameter, layout = self._traits.parameters[name], self._layout
        layer, shape = parameter.layer, parameter.shape
        if layer is None or len(shape) < 2:
            return
        shares: Counter[int] = Counter()
        self._fewest_copies = min(self._fewest_copies, copies)
        for rank, piece in pieces:
            shares[rank] += piece.tensor.numel() if piece.held is None else int(piece.held.sum())
            self._layers[rank].add(layer)
            self._is_flattened |= piece.held is not None
        is_expert = parameter.role is Role.EXPERT
        # Engines may keep routers and experts whole under tp.
        follows_tp = parameter.role is Role.ATTENTION or layer not in self._traits.moe_layers
        follows_tp = follows_tp and not parameter.may_stay_whole
        replicas = 1 if layout.zero == 3 else layout.dp * layout.cp // (layout.ep if is_expert else 1)
        allowed = replicas * (1 if follows_tp else layout.tp)
        rank, share = shares.most_common(1)[0]
        if follows_tp and layout.tp > 1 and share == math.prod(shape):
            yield contradiction(name, f"rank {rank} holds all of it, though {layout.name} splits it")
        elif is_expert and share > math.prod(shape) // layout.ep:
            what = f"rank {rank} holds more than its share of the experts under {layout.name}"
            yield contradiction(name, what)
        elif copies > allowed:
            what = f"{copies} ranks hold the same elements, where {layout.name} has {allowed}"
            yield contradiction(name, what)

    def stages(self) -> Iterator[Finding]:
        """Fail unless the layers seen so far lie in `pp` stages, each with `vp` runs of adjacent layers."""
        layout, blocks = self._layout, self._traits.anatomy.blocks
        stages = {frozenset(layers) for layers in self._layers.values()}
        if not stages and not self._traits.num_layers:  # a script's own model need have no blocks
            return
        # Where every matrix may stay whole, some must still be split.
        replicas = 1 if layout.zero == 3 else max(1, layout.dp * layout.cp // (2 if self._is_sharded else 1))
        if stages and self._fewest_copies > max(1, replicas * layout.tp // max(layout.tp, layout.ep)):
            yield contradiction(blocks, f"no weight is split as {layout.name} says")
        if self._is_flattened and layout.pp == 1:  # a shard of one flat tensor has only some of the layers
            return
        if len(stages) != layout.pp:
            what = f"the layers lie in {len(stages)} stages, where {layout.name} has {layout.pp}"
            yield contradiction(blocks, what)
        for stage in stages:
            num_runs = sum(layer - 1 not in stage for layer in stage)
            if num_runs != layout.vp:
                what = f"a stage has {num_runs} runs of layers, where {layout.name} has {layout.vp}"
                yield contradiction(blocks, what)


def optimizer_is_split(layout: Layout, name: str, copies: int) -> Iterator[Finding]:
    """Under ZeRO, fail a block's parameter if too many ranks hold the same part of its optimizer state.

    Up to tp copies are allowed, because a parameter that tp does not split is replicated on every tp rank.
    """
    if layout.zero and copies > layout.tp:
        what = f"{copies} ranks keep its optimizer state, though {layout.name} splits that"
        yield contradiction(name, what)


def too_many_copies(where: str, copies: int, allowed: int) -> Iterator[Finding]:
    if copies > allowed:
        yield contradiction(where, f"{copies} ranks compute the same token, where the layout has {allowed}")


def unexpected_names(found: list[str], shapes: Mapping[str, object]) -> Iterator[Finding]:
    return (broken(name, "the model has no such parameter") for name in found if name not in shapes)
