"""Under pp, Muon steps the prediction head's copy of the embedding, while Adam steps the first stage's.

It needs emerging-optimizers and Triton.
"""

from ranks import run_ranks  # isort: skip

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec, get_gpt_mtp_block_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.transformer import TransformerConfig
from megatron_split import SIZES, difference_between_ranks

from runners.backends.megatron.cpu import redirect_cuda_to_cpu
from runners.backends.megatron.internals import muon_builder  # Megatron's own, with two keywords renamed

BUILDERS = {"muon": muon_builder(), "adam": get_megatron_optimizer}


def difference_after_a_step(kind):
    redirect_cuda_to_cpu()
    parallel_state.initialize_model_parallel(1, 2)
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    stages = {"num_layers": 2, "pipeline_model_parallel_size": 2, "pipeline_dtype": torch.float32}
    config = TransformerConfig(**SIZES | stages, use_cpu_initialization=True, mtp_num_layers=1)
    spec, is_first = get_gpt_layer_local_spec(), parallel_state.is_pipeline_first_stage()
    head = get_gpt_mtp_block_spec(config, spec, use_transformer_engine=False)
    model = GPTModel(
        config, spec, 50, 8, is_first, not is_first, position_embedding_type="rope", mtp_block_spec=head
    )
    wrapped = DistributedDataParallel(config, DistributedDataParallelConfig(), model)
    optimizer = BUILDERS[kind](OptimizerConfig(optimizer=kind, lr=0.1, clip_grad=0.0), [wrapped])
    weight = model.embedding.word_embeddings.weight
    weight.main_grad.copy_(torch.randn(weight.shape, generator=torch.Generator().manual_seed(0)))
    optimizer.step()
    return difference_between_ranks(weight.detach())


muon, adam = (run_ranks(difference_after_a_step, 2, kind) for kind in BUILDERS)
print(f"the embedding's copies differ by: right: 0.000  Muon: {muon:.3f}  Adam: {adam:.3f}")
