"""Experts with biases must stay whole under tp, and Megatron then reduces their gradients wrongly."""

from ranks import run_ranks  # isort: skip

import torch
from megatron.core.distributed import finalize_model_grads
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
from megatron_split import backward, build, difference_between_ranks


def model_and_expert(ep):
    spec = get_gpt_layer_local_spec(num_experts=2)
    # Megatron's local norm refuses sequence parallelism.
    spec.submodules.input_layernorm = spec.submodules.pre_mlp_layernorm = IdentityOp
    block = TransformerBlockSubmodules([spec], layer_norm=IdentityOp)
    model = build(TransformerConfig, block, ep, num_moe_experts=2, sequence_parallel=True)
    experts = model.decoder.layers[0].mlp.experts.local_experts
    for expert in experts:  # it adds its bias in place, which autograd refuses
        expert.linear_fc2.register_forward_hook(lambda _module, _args, output: (output[0].clone(), output[1]))
    return model, experts[0]


def copies_differ():
    """Both ranks hold this expert, so they should end with the same gradient."""
    model, expert = model_and_expert(ep=1)
    backward(model)
    return difference_between_ranks(expert.linear_fc1.weight.main_grad)


def changes():
    """Only this rank holds this expert, so no reduction should add to its gradients."""
    model, expert = model_and_expert(ep=2)
    wrapped = backward(model, finalize=False)
    gradients = expert.linear_fc2.bias.main_grad, expert.linear_fc1.bias.main_grad
    before = [gradient.clone() for gradient in gradients]
    finalize_model_grads([wrapped])
    return [(torch.dist(new, old) / old.norm()).item() for new, old in zip(gradients, before, strict=True)]


def reported_norm():
    """The gradient is made 1 for the 32 values of each expert's second bias, so its norm is 8."""
    model, _ = model_and_expert(ep=2)
    optimizer = get_megatron_optimizer(OptimizerConfig(lr=0.1), [backward(model)])
    for name, parameter in model.named_parameters():
        parameter.main_grad.fill_(name.endswith("linear_fc2.bias"))
    return float(optimizer.step()[1])


print(f"without ep, two copies' gradients differ by: right: 0.000  found: {run_ranks(copies_differ, 2):.3f}")
second, first = run_ranks(changes, 2)
print(f"with ep, the reduction adds: right: 0.000  second bias: {second:.3f}  first bias: {first:.3f}")
print(f"with ep, the gradient norm: right: 8.000  found: {run_ranks(reported_norm, 2):.3f}")
