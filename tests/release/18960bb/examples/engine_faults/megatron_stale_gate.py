"""With both overlaps on, a shared expert reads its gate before the other ranks' updates have arrived."""

from ranks import run_ranks  # isort: skip

import torch
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.transformer.moe import moe_utils
from megatron_small import build_chunks

EXPERTS = {"num_moe_experts": 2, "moe_token_dispatcher_type": "alltoall", "add_bias_linear": False}
SHARED = {"moe_shared_expert_intermediate_size": 16, "moe_shared_expert_gate": True}
SHARDED = {"use_distributed_optimizer": True, "overlap_param_gather": True}


def first_pass_against_second(overlap):
    moe_utils.te_general_gemm = None  # the router reads this name, which only Transformer Engine defines
    (chunk,) = build_chunks(**EXPERTS, **SHARED, moe_shared_expert_overlap=overlap)
    options = DistributedDataParallelConfig(**SHARDED, overlap_grad_reduce=True, bucket_size=1)
    model = DistributedDataParallel(chunk.config, options, chunk)
    optimizer = get_megatron_optimizer(OptimizerConfig(lr=0.1, **SHARDED), [model])
    tokens = torch.arange(8)[None]
    model.disable_forward_pre_hook(param_sync=False)  # as Megatron-LM does for its first step
    model(tokens, tokens, None).square().mean().backward()
    finalize_model_grads([model])
    optimizer.step()
    model.enable_forward_pre_hook()
    with torch.no_grad():
        first = model(tokens, tokens, None)
        model.start_param_sync(force_sync=True)
        return (first - model(tokens, tokens, None)).abs().max().item()


overlapped, plain = (run_ranks(first_pass_against_second, 2, flag) for flag in (True, False))
print(f"logits off by: right: 0.000  overlap: {overlapped:.3f}  default: {plain:.3f}")
