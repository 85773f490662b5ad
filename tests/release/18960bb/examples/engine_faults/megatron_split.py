"""For the other scripts: a backward pass of a one-layer GPTModel under tp, with Megatron's reductions."""

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.models.gpt import GPTModel
from megatron.core.transformer.moe import moe_utils

from runners.backends.megatron.cpu import redirect_cuda_to_cpu

SIZES = {"num_layers": 1, "hidden_size": 32, "num_attention_heads": 4, "init_method_std": 0.2}


def build(config_class, spec, ep=1, **options):
    """All the ranks form one tp group. Experts are never split by it."""
    redirect_cuda_to_cpu()
    moe_utils.te_general_gemm = None  # the router reads this name, which only Transformer Engine defines
    tp = dist.get_world_size()
    parallel_state.initialize_model_parallel(tp, expert_model_parallel_size=ep, expert_tensor_parallel_size=1)
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    layout = {
        "tensor_model_parallel_size": tp,
        "expert_model_parallel_size": ep,
        "expert_tensor_parallel_size": 1,
    }
    quiet = {"hidden_dropout": 0.0, "attention_dropout": 0.0, "use_cpu_initialization": True}
    config = config_class(**SIZES, **layout, **quiet, **options)
    return GPTModel(config, spec, vocab_size=50, max_sequence_length=8, position_embedding_type="rope")


def backward(model, finalize=True):
    wrapped = DistributedDataParallel(model.config, DistributedDataParallelConfig(), model)
    ids = torch.arange(16).view(2, 8)
    wrapped(ids, None, None, labels=ids + 1).mean().backward()
    if finalize:
        finalize_model_grads([wrapped])
    return wrapped


def difference_between_ranks(gradient):
    """Relative to this rank's gradient."""
    both = [torch.empty_like(gradient) for _ in range(2)]
    dist.all_gather(both, gradient)
    return ((both[0] - both[1]).norm() / gradient.norm()).item()
