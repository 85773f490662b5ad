"""The `megatron_fused` backend: the local layer spec with Megatron's fused kernels on."""

import importlib.util
from typing import Any

from runners.backends.megatron.engine import MegatronEngine
from runners.backends.megatron.families import FAMILIES
from runners.backends.megatron.options.kernels import FUSIONS, SOFTMAX, watch_kernels
from runners.backends.megatron.settings.idle import LOCAL, idle_rules
from runners.backends.megatron.settings.translate import activation_name, transformer_settings
from runners.backends.protocol import Setup
from runners.backends.rules.idle import why_idle
from runners.cell import Cell
from runners.notes import not_tested

# megatron-core builds these fused kernels with `torch.compile`, so they need no other package.
_OWN = ("bias_activation_fusion", "bias_dropout_fusion", "cross_entropy_loss_fusion")
# These fusions need another package. Each maps to the module that has its kernel, and a name for the report.
_BORROWED = {
    "apply_rope_fusion": ("transformer_engine", "Transformer Engine"),
    "gradient_accumulation_fusion": ("fused_weight_gradient_mlp_cuda", "Apex"),
    SOFTMAX: ("scaled_upper_triang_masked_softmax_cuda", "Apex"),
}


class FusedEngine(MegatronEngine):
    def __init__(self, setup: Setup) -> None:
        options = dict.fromkeys(_OWN, True) | _activation_options(setup) | _borrowed_options(setup)
        watch_kernels(setup.notes.called_kernels)
        super().__init__(setup.with_options(options | setup.options))
        setup.notes.fusions += [name for name in FUSIONS if getattr(self.config, name)]
        # It is an error if an option of the user's has no effect. One of ours is only reported.
        for name in options.keys() - setup.options.keys():
            setup.notes.awaited_options.pop(name, None)
        if setup.device.type == "cpu":
            name = setup.cell.backend.name
            setup.notes.note(f"On a CPU, the fused functions of {name} run without being compiled.")


def _activation_options(setup: Setup) -> dict[str, Any]:
    """The options that turn on the fused activation, which Megatron has for SwiGLU and tanh GELU.

    Its `MLP` selects the fused tanh GELU kernel when `activation_func` is `F.gelu`, the exact GELU.
    """
    activation = activation_name(setup.traits)
    if activation == "tanh_gelu":
        return {"activation_func": "gelu"} if setup.options.get("bias_activation_fusion", True) else {}
    is_swiglu = activation == "silu" and "gated_linear_unit" in FAMILIES[setup.traits.model_type].constants
    return {"bias_activation_fusion": is_swiglu}


def _borrowed_options(setup: Setup) -> dict[str, Any]:
    if setup.device.type == "cpu":
        return {}
    backend = setup.cell.backend.name
    found = [name for name, (module, _) in _BORROWED.items() if importlib.util.find_spec(module)]
    lacking = ", ".join(f"{name} ({source})" for name, (_, source) in _BORROWED.items() if name not in found)
    if lacking:
        setup.notes.note(not_tested(f"{backend} ran without the kernels that are not installed: {lacking}."))
    unfit = {name: why for name, why in unfit_kernels(setup.cell).items() if name in found}
    for name in unfit.keys() - setup.options.keys():
        setup.notes.note(f"{backend} leaves {name} off {unfit[name]}.")
    rules = idle_rules(setup.cell, setup.options, LOCAL, on_cpu=False)
    return {name: True for name in found if name not in unfit and not why_idle(name, True, rules)}


def unfit_kernels(cell: Cell) -> dict[str, str]:
    """The kernels that cannot serve this cell, each with where and why."""
    unfit = {}
    if cell.input.needs_mask or any(cell.model.traits.windows):
        unfit[SOFTMAX] = "under a mask or a window, since its kernel ignores both"
    if transformer_settings(cell.model.traits).get("multi_latent_attention"):
        unfit["apply_rope_fusion"] = "in latent attention, where it needs YaRN and heads of certain sizes"
    return unfit
