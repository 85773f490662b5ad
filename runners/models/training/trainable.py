"""Which of a model's parameters a cell trains, and which it holds in fp32: adapters, `frozen`, `autocast`."""

from collections.abc import Collection, Iterable, Mapping
from fnmatch import fnmatchcase

from runners.cell import Cell
from runners.errors import UsageError, unknown
from runners.parameters import Parameter, ParameterSet, Role

_16_BITS = ("bfloat16", "float16")


def with_parameters(cell: Cell, parameters: Mapping[str, Parameter]) -> Cell:
    traits = cell.model.traits
    traits = traits.but(parameters=traits.parameters.but(parameters=dict(parameters)))
    return cell.but(model=cell.model.but(traits=traits))


def adapted(cell: Cell, trained: Collection[str], in_fp32: Collection[str]) -> Cell:
    """The cell in which just the parameters `trained` train, and those `in_fp32` are held in fp32."""
    parameters = {
        name: old.but(trains=name in trained, fp32_under=_16_BITS if name in in_fp32 else old.fp32_under)
        for name, old in cell.model.traits.parameters.parameters.items()
    }
    return with_parameters(cell, parameters)


def as_declared(cell: Cell, keeps_adapters_in_fp32: bool) -> Cell:
    """The cell with what its backend file declares. Its parameters already include those of any adapter."""
    backend = cell.backend
    parameters = cell.model.traits.parameters
    every = parameters.parameters
    adapters = parameters.with_role(Role.ADAPTER)
    # `from_pretrained` also trains a parameter that the model's code creates with no gradient.
    if not (adapters or backend.frozen or backend.autocast) and len(parameters.trained) == len(every):
        return cell
    trained = [name for name in adapters if every[name].trains] if adapters else list(every)
    trained = sorted(set(trained) - named_by(backend.frozen, parameters))
    if every and not trained:
        raise UsageError("`frozen` leaves no parameter to train. Name fewer.")
    # peft leaves its copy of a whole module in that module's dtype.
    wide = [name for name in adapters if keeps_adapters_in_fp32 and ".modules_to_save." not in name]
    return adapted(cell, set(trained), every if backend.autocast else wide)


def named_by(patterns: Iterable[str], parameters: ParameterSet) -> set[str]:
    """The parameters that globs name, directly, by a module that holds them, or by a tied name."""
    names: set[str] = set()
    for pattern in patterns:
        matched = {
            name
            for alias, name in parameters.first_names.items()
            if fnmatchcase(alias, pattern) or fnmatchcase(alias, f"{pattern}.*")
        }
        if not matched and parameters.parameters:  # a model that could not be described has none
            raise unknown("parameter in `frozen`", pattern, parameters.first_names, "`*` matches any text.")
        names |= matched
    return names
