"""Under tp, the gradient norm counts the attention sinks of the first rank alone."""

from ranks import run_ranks  # isort: skip

from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.transformer import TransformerConfig
from megatron_split import backward, build


def reported_norm():
    model = build(TransformerConfig, get_gpt_layer_local_spec(), softmax_type="learnable")
    optimizer = get_megatron_optimizer(OptimizerConfig(lr=0.1), [backward(model)])
    # The gradient is made 1 for each of the four sinks and 0 elsewhere, so its norm is 2.
    for name, parameter in model.named_parameters():
        parameter.main_grad.fill_(name.endswith("softmax_offset"))
    return float(optimizer.step()[1])


whole, split = (run_ranks(reported_norm, tp) for tp in (1, 2))
print(f"gradient norm: right: 2.000  tp1: {whole:.3f}  tp2: {split:.3f}")
