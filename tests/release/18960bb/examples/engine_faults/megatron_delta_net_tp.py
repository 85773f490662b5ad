"""Under tp without sp, the gradient of the gated delta net's output norm is not summed over the ranks."""

from ranks import run_ranks  # isort: skip

import torch.nn.functional as F
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.ssm import gated_delta_net
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.torch_norm import WrappedTorchNorm
from megatron_split import backward, build, difference_between_ranks

SIZES = {
    "conv_kernel_dim": 4,
    "key_head_dim": 8,
    "value_head_dim": 8,
    "num_key_heads": 2,
    "num_value_heads": 4,
}


def differences():
    # Its path in torch takes only this function from flash-linear-attention.
    gated_delta_net.HAVE_FLA, gated_delta_net.l2norm = True, lambda values: F.normalize(values, dim=-1)
    spec = get_gpt_layer_local_spec(normalization="RMSNorm")
    parts = gated_delta_net.GatedDeltaNetSubmodules(ColumnParallelLinear, WrappedTorchNorm, RowParallelLinear)
    spec.submodules.self_attention = ModuleSpec(gated_delta_net.GatedDeltaNet, submodules=parts)
    sizes = {f"linear_{name}": size for name, size in SIZES.items()}
    options = {"deterministic_mode": True, "normalization": "RMSNorm", "activation_func": F.silu}
    backward(model := build(TransformerConfig, spec, **options, **sizes))
    layer = model.decoder.layers[0]
    norms = layer.self_attention.out_norm, layer.input_layernorm
    return [difference_between_ranks(norm.weight.main_grad) for norm in norms]


output, other = run_ranks(differences, 2)
print(f"the ranks' gradients differ by: right: 0.000  output norm: {output:.3f}  input norm: {other:.3f}")
