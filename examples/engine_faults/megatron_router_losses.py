"""The gradients of a router's further losses depend on how the same tokens are shared out.

And the counts that its bias is updated from are rounded to the model's dtype.
"""

from ranks import run_ranks  # isort: skip

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import Float16Module
from megatron.core.transformer.moe.router import TopKRouter

from runners.backends.megatron.cpu import redirect_cuda_to_cpu

torch.manual_seed(0)
LOGITS = torch.randn(16, 2, 4)  # [sequence, rows, experts]
PADDING = torch.arange(16)[:, None] >= torch.tensor([16, 8])  # the second half of the second row


def build(tp=1, kind="none", per_token=False, **options):
    redirect_cuda_to_cpu()
    parallel_state.initialize_model_parallel(tp)
    config = TransformerConfig(
        num_layers=1,
        hidden_size=8,
        num_attention_heads=2,
        num_moe_experts=4,
        add_bias_linear=False,
        moe_router_load_balancing_type=kind,
        moe_aux_loss_coeff=float(kind != "none"),
        calculate_per_token_loss=per_token,
        tensor_model_parallel_size=tp,
        sequence_parallel=tp > 1,
        **options,
    )
    return TopKRouter(config, ProcessGroupCollection.use_mpu_process_groups())


def gradient(router, logits, padding=None):
    logits = logits.clone().requires_grad_()
    (0 * router.routing(logits, padding)[0]).sum().backward()
    return logits.grad


def first_row(per_token, padding):
    """Its gradient beside a second row, over that alone. A mean over two rows should halve it."""
    router = build(kind="seq_aux_loss", per_token=per_token)
    return (gradient(router, LOGITS, padding)[:, 0].norm() / gradient(router, LOGITS[:, :1]).norm()).item()


def last_row_over_dp():
    """DDP then takes the mean of the ranks' gradients."""
    dp = dist.get_world_size()
    own = LOGITS.chunk(dp, 1)[dist.get_rank()]
    return gradient(build(kind="global_aux_loss"), own)[:, -1].norm().item() / dp


def shorter_microbatch():
    """Its gradient after one with twice the same tokens, over that alone. The experts' shares are equal."""
    router = build(kind="global_aux_loss")
    alone = gradient(router, LOGITS)
    router.reset_global_aux_loss_tracker()
    gradient(router, LOGITS.repeat(2, 1, 1))
    return (gradient(router, LOGITS).norm() / alone.norm()).item()


def z_loss_of_last_token(per_token, padding):
    tp, rank = dist.get_world_size(), dist.get_rank()
    router = build(tp, per_token=per_token, moe_z_loss_coeff=1.0)
    own = None if padding is None else padding.chunk(tp)[rank]
    return gradient(router, LOGITS.chunk(tp)[rank], own)[-1, 0].norm().item()


def bias_under_padding():
    router = build(moe_router_score_function="sigmoid", moe_router_enable_expert_bias=True)
    try:
        gradient(router, LOGITS, PADDING)
    except RuntimeError:
        return "raises"
    return "runs"


def load_in_bf16():
    """300 microbatches each send one token to the first expert."""
    router = build(moe_router_score_function="sigmoid", moe_router_enable_expert_bias=True, bf16=True)
    Float16Module(router.config, router)
    for _ in range(300):
        router.routing(torch.tensor([[[9.0, 0.0, 0.0, 0.0]]]))
    return int(router.local_tokens_per_expert[0])


def two_ranks_over_one(function, *arguments):
    return run_ranks(function, 2, *arguments) / run_ranks(function, 1, *arguments)


per_token, padded = run_ranks(first_row, 1, True, None), 2 * run_ranks(first_row, 1, False, PADDING)
print(f"seq_aux_loss: right: 1.000  per-token loss: {per_token:.3f}  beside a short row: {padded:.3f}")
dp2, shorter = two_ranks_over_one(last_row_over_dp), run_ranks(shorter_microbatch, 1)
print(f"global_aux_loss: right: 1.000  dp2: {dp2:.3f}  after a longer microbatch: {shorter:.3f}")
per_token, padded = (
    two_ranks_over_one(z_loss_of_last_token, *way) for way in [(True, None), (False, PADDING)]
)
print(f"z-loss at tp2: right: 1.000  per-token loss: {per_token:.3f}  padded: {padded:.3f}")
print(f"an expert's load: right: 300  bf16: {run_ranks(load_in_bf16, 1)}")
print(f"a bias under a padding mask: {run_ranks(bias_under_padding, 1)}")
