"""With `calculate_per_token_loss` under sequence parallelism, the balancing loss is divided by tp."""

from ranks import run_ranks  # isort: skip

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe.router import TopKRouter

from runners.backends.megatron.cpu import redirect_cuda_to_cpu


def balancing_gradient(per_token):
    """The norm of the gradient of all router logits, with the tokens shared out over the ranks."""
    redirect_cuda_to_cpu()
    tp = dist.get_world_size()
    parallel_state.initialize_model_parallel(tp)
    config = TransformerConfig(
        num_layers=1,
        hidden_size=8,
        num_attention_heads=2,
        num_moe_experts=4,
        add_bias_linear=False,
        moe_aux_loss_coeff=1.0,
        calculate_per_token_loss=per_token,
        tensor_model_parallel_size=tp,
        sequence_parallel=tp > 1,
    )
    logits = torch.randn(16, 1, 4).chunk(tp)[dist.get_rank()].requires_grad_()
    router = TopKRouter(config, ProcessGroupCollection.use_mpu_process_groups())
    (0 * router.routing(logits)[0]).sum().backward()
    dist.all_reduce(squares := logits.grad.square().sum())
    return squares.sqrt().item()


per_token, default = (
    run_ranks(balancing_gradient, 2, option) / run_ranks(balancing_gradient, 1, option)
    for option in (True, False)
)
print(f"gradient at tp2 over tp1: right: 1.000  per-token loss: {per_token:.3f}  default: {default:.3f}")
