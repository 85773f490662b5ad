"""A model whose vocabulary a script has resized, or whose head it has replaced by one that gives scores."""

from collections.abc import Mapping

from runners.cell import Model
from runners.parameters import Parameter, Role


def with_other_head(model: Model, shapes: Mapping[str, tuple[int, ...]], score_head: str | None) -> Model:
    """`shapes` are those of the parameters that are new or resized."""
    traits, config = model.traits, model.config
    parameters = dict(traits.parameters.parameters)
    for name, shape in shapes.items():
        new = Parameter(shape=shape, role=Role.HEAD, layer=None, local_name=name)
        parameters[name] = parameters[name].but(shape=shape) if name in parameters else new
    if resized := shapes.get(f"{traits.anatomy.embedding}.weight"):
        traits, config = traits.but(vocab_size=resized[0]), config | {"vocab_size": resized[0]}
    if score_head:
        old = f"{traits.anatomy.head}."
        parameters = {
            name: parameter.but(
                tied_names=tuple(tied for tied in parameter.tied_names if not tied.startswith(old))
            )
            for name, parameter in parameters.items()
            if not name.startswith(old)
        }
        num_scores = shapes[f"{score_head}.weight"][0]
        traits = traits.but(
            anatomy=traits.anatomy.but(head=score_head), vocab_size=num_scores, scores=True, tied=False
        )
    return model.but(
        config=config, traits=traits.but(parameters=traits.parameters.but(parameters=parameters))
    )
