"""A small GPTModel on the CPU, for the Megatron scripts. Of matrix it takes only the device redirection."""

from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.transformer import TransformerConfig

from runners.backends.megatron.cpu import redirect_cuda_to_cpu


def build_chunks(pp=1, vp=None, tied=False, **options):
    redirect_cuda_to_cpu()
    parallel_state.initialize_model_parallel(1, pp, vp)
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    config = TransformerConfig(
        num_layers=4,
        hidden_size=32,
        num_attention_heads=4,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        init_method_std=0.2,
        use_cpu_initialization=True,
        pipeline_model_parallel_size=pp,
        virtual_pipeline_model_parallel_size=vp,
        **options,
    )
    return [
        GPTModel(
            config,
            get_gpt_layer_local_spec(num_experts=config.num_moe_experts),
            vocab_size=50,
            max_sequence_length=8,
            share_embeddings_and_output_weights=tied,
            pre_process=parallel_state.is_pipeline_first_stage(ignore_virtual=False, vp_stage=stage),
            post_process=parallel_state.is_pipeline_last_stage(ignore_virtual=False, vp_stage=stage),
            vp_stage=stage,
        )
        for stage in (range(vp) if vp else [None])
    ]
