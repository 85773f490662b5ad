"""The routers of the head for multi-token prediction get no padding mask, so they count the padding."""

from ranks import run_ranks  # isort: skip

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec, get_gpt_mtp_block_spec
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe import moe_utils
from megatron.core.transformer.moe.router import TopKRouter
from megatron_split import SIZES

from runners.backends.megatron.cpu import redirect_cuda_to_cpu


def counted_tokens():
    redirect_cuda_to_cpu()
    moe_utils.te_general_gemm = None  # the router reads this name, which only Transformer Engine defines
    parallel_state.initialize_model_parallel()
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    config = TransformerConfig(
        **SIZES,
        use_cpu_initialization=True,
        add_bias_linear=False,
        num_moe_experts=4,
        moe_router_load_balancing_type="global_aux_loss",
        moe_aux_loss_coeff=1.0,
        mtp_num_layers=1,
    )
    spec = get_gpt_layer_local_spec(num_experts=4)
    head = get_gpt_mtp_block_spec(config, spec, use_transformer_engine=False)
    model = GPTModel(config, spec, 50, 8, position_embedding_type="rope", mtp_block_spec=head)
    ids = torch.arange(8)[None]
    model(ids, ids, None, labels=ids + 1, padding_mask=ids >= 5)
    routers = (module for module in model.modules() if isinstance(module, TopKRouter))
    return [int(router.global_tokens_per_expert.sum()) // router.topk for router in routers]


decoder, head = run_ranks(counted_tokens, 1)
print(f"tokens that a router counts: right: 5  head: {head}  decoder: {decoder}")
