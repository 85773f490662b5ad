"""Records the gradient that a loss gives its model past the logits: at the hidden states, or at a weight.

It is read on the edges of autograd's graph by which it leaves the loss's own nodes, in the script's own
backward pass.
"""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor

from runners.backends.script.passes.loss_graph import nodes_between
from runners.backends.script.passes.watch import Pass, gathered
from runners.backends.script.wrapping import ours


def _gives_no_scores(forward: Pass) -> bool:
    return forward.outputs.logits is None and forward.outputs.token_losses is None


def _nodes_before(ends: Collection[Any]) -> set[Any]:
    return set(nodes_between(ends, ())) - set(ends)


def _owner_test(passes: Sequence[Pass], in_model: Collection[Any]) -> Callable[[Any], bool]:
    """Under FSDP, the weights in the graph are not those that the model lists."""
    listed = {id(parameter) for one in passes for parameter in one.model.parameters()}
    return lambda node: node in in_model or id(getattr(node, "variable", None)) in listed


class Bypass:
    """Of one step."""

    def __init__(self, records: bool) -> None:
        """Unless it `records`, it only notes that there is such a gradient."""
        self._records = records
        self.weight_gradients: dict[str, Tensor] = {}
        self.is_complete = True  # nothing has gone past the places that are read
        self.includes_head: set[bool] = (
            set()
        )  # for each backward pass, whether the logits count as the loss's

    def watch(self, roots: Sequence[Any], passes: Sequence[Pass]) -> None:
        """Call this before each backward pass."""
        outputs = [node for one in passes for node in one.outputs.nodes]
        # A model that gives its loss and no more may have any loss, so that counts as the script's own.
        is_opaque = self._records and all(map(_gives_no_scores, passes))
        leaves = [node for node in nodes_between(roots, outputs) if hasattr(node, "variable")]
        is_models = _owner_test(passes, _nodes_before(outputs) if leaves else ())
        # A loss may also train another model, such as a critic.
        if not passes or not (is_opaque or any(map(is_models, leaves))):
            self.includes_head.add(False)
        elif not (self._records and self._follow(roots, passes, is_opaque, is_models)):
            self.is_complete = False

    def _follow(
        self, roots: Sequence[Any], passes: Sequence[Pass], is_opaque: bool, is_models: Callable[[Any], bool]
    ) -> bool:
        """False if the gradient enters the model at a place that is not read."""
        outputs = [node for one in passes for node in one.outputs.nodes]
        imbalances = [one.outputs.imbalance.node for one in passes if one.outputs.imbalance]
        edges = ((one.outputs.hidden_states, one) for one in passes)
        # Of a class that matrix does not know, the logits are the last states that it sees.
        hidden = {edge.node: one for edge, one in edges if edge and edge.node not in outputs}
        # A fused head that also gives entropies shares its nodes with them. Then it is all left to the loss.
        cuts = [(True, [*imbalances, *hidden])] if hidden else []
        if not is_opaque:
            cuts.insert(0, (False, [*outputs, *hidden]))
        for includes_head, ends in cuts:
            nodes = [node for node in nodes_between(roots, ends) if not hasattr(node, "variable")]
            if _nodes_before(ends).isdisjoint(nodes):
                self.includes_head.add(includes_head)
                self._hook(nodes, hidden, passes[-1], is_models)
                return True
        return False

    def _hook(
        self, nodes: Sequence[Any], hidden: dict[Any, Pass], last: Pass, is_models: Callable[[Any], bool]
    ) -> None:
        names = {id(weight): name for name, weight in last.adapter.open(last.model).parameters.items()}
        for node in nodes:
            for place, (earlier, result) in enumerate(node.next_functions):
                forward = hidden.get(earlier)
                if (
                    forward
                    and forward.outputs.hidden_states
                    and forward.outputs.hidden_states.output_nr == result
                ):
                    _on_edge(node, place, partial(self._add_to_hidden_states, forward))
                elif forward:
                    self.is_complete = False
                elif hasattr(earlier, "variable") and is_models(earlier):
                    _on_edge(node, place, partial(self._add_to_weight, names.get(id(earlier.variable))))

    def _add_to_hidden_states(self, forward: Pass, gradient: Tensor) -> None:
        if gradient.shape[:-1] != forward.inputs.ids.shape:
            self.is_complete = False
            return
        earlier = forward.outputs.hidden_gradient
        forward.outputs.hidden_gradient = gathered(gradient).cpu().float() + (
            0 if earlier is None else earlier
        )

    def _add_to_weight(self, name: str | None, gradient: Tensor) -> None:
        if name is None or isinstance(gradient, DTensor):
            self.is_complete = False
            return
        self.weight_gradients[name] = gradient.detach().cpu().float() + self.weight_gradients.get(name, 0)


def _on_edge(node: Any, place: int, callback: Callable[[Tensor], None]) -> None:
    def hook(gradients: Sequence[Tensor | None], _: Any) -> None:
        handle.remove()  # a graph may be kept for another backward pass
        if (gradient := gradients[place]) is not None:
            callback(gradient)

    handle = node.register_hook(ours(hook))
