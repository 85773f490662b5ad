"""Reads the options of Megatron's Muon, and finds the matrices that it takes."""

from collections.abc import Iterator
from typing import Literal

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from runners.backends.megatron.families import FAMILIES
from runners.backends.rules.file_options import read_options
from runners.base.records import Record
from runners.cell import Cell
from runners.obstacles import Unjudged
from runners.recipe import CannotFollow, Muon, MuonGain, MuonMatrices

PACKAGES = ("emerging-optimizers", "triton")  # the first imports the second, and does not declare it
_QKV = "self_attention.linear_qkv"
# The polynomials of the five Newton-Schulz iterations that Megatron calls quintic.
_QUINTIC = (
    (4.0848, -6.8946, 2.9270),
    (3.9505, -6.3029, 2.6377),
    (3.7418, -5.5913, 2.3037),
    (2.8769, -3.1427, 1.2046),
    (2.8366, -3.0525, 1.2012),
)
_ONLY = {"muon_coefficient_type": "quintic", "muon_scalar_optimizer": "adam", "decoupled_weight_decay": True}


class _Muon(Record):
    muon_momentum: NonNegativeFloat = 0.95
    muon_use_nesterov: bool = False
    muon_nesterov: bool = False  # its name in later releases
    muon_split_qkv: bool = True
    muon_scale_mode: MuonGain = "spectral"
    muon_extra_scale_factor: PositiveFloat = 1.0
    muon_num_ns_steps: PositiveInt = 5
    muon_fp32_matmul_prec: Literal["medium", "high", "highest"] = "medium"
    # The truth takes whole matrices in every mode, as one rank does.
    muon_tp_mode: Literal["blockwise", "duplicated", "distributed"] = "blockwise"


def uses_muon(cell: Cell) -> bool:
    return cell.backend.options.get("optimizer") in ("muon", "dist_muon")


def muon_obstacles(cell: Cell) -> Iterator[str]:
    if uses_muon(cell) and cell.dtype.torch_name == "float16":
        yield "Megatron's Muon takes no fp16"
    if uses_muon(cell) and cell.backend.options.get("use_distributed_optimizer", cell.layout.zero):
        yield Unjudged("matrix runs Megatron's Muon without the distributed optimizer")  # 0.16.1 refuses it


def declared_matrices(cell: Cell) -> MuonMatrices:
    options = cell.backend.options
    for name, value in options.items():
        is_unknown = name.startswith("muon_") and name not in {*_Muon.model_fields, *_ONLY}
        if is_unknown or value != _ONLY.get(name, value):
            raise CannotFollow(f"Megatron's Muon with {name}={value}")
    declared = read_options(_Muon, options)
    muon = Muon(
        coefficients=_QUINTIC[0],
        later_coefficients=_QUINTIC[1:],
        num_iterations=declared.muon_num_ns_steps,
        matches_adamw=False,
        gain=declared.muon_scale_mode,
        gain_factor=declared.muon_extra_scale_factor,
        iterates_in_bf16=declared.muon_fp32_matmul_prec != "highest",
    )
    return MuonMatrices(
        muon=muon,
        momentum=declared.muon_momentum,
        nesterov=declared.muon_use_nesterov or declared.muon_nesterov,
        eps=1e-7,
        stacks=tuple(_stacks(cell, declared.muon_split_qkv)),
    )


def _stacks(cell: Cell, splits_qkv: bool) -> Iterator[tuple[str, ...]]:
    """Muon takes each matrix of a block as Megatron holds it, so a gate and its up projection are one.

    The order of a matrix's rows makes no difference to it.
    """
    traits = cell.model.traits
    if not (family := FAMILIES.get(traits.model_type)):
        return
    is_cut_otherwise = family.transposed or family.alternates_gate_and_up or traits.recurrent_layers
    if is_cut_otherwise or (splits_qkv and len(family.block.get(_QKV, ())) == 1):
        raise CannotFollow(f"Megatron's Muon on {traits.model_type}, whose matrices it holds in other shapes")
    stack_of = {
        f"{part}.weight": [f"{other}.weight" for other in parts]
        for module, parts in family.block.items()
        for part in parts
        if not (splits_qkv and module == _QKV)
    }
    for parameter in traits.parameters.parameters.values():
        stack = stack_of.get(parameter.local_name, [parameter.local_name])
        if parameter.layer is not None and len(parameter.shape) > 1 and parameter.local_name == stack[0]:
            yield tuple(traits.anatomy.inside(parameter.layer, name) for name in stack)
