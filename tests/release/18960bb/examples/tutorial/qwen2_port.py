"""A port of Qwen2 to Megatron's GPTModel, with two mistakes that docs/tutorial.md finds."""

from pathlib import Path

import torch
import torch.nn.functional as F
from megatron.core import ModelParallelConfig, parallel_state
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.core.transformer import TransformerConfig
from torch import Tensor
from transformers import AutoModelForCausalLM, PreTrainedModel


def build(hf_folder: Path, parallel: ModelParallelConfig) -> GPTModel:
    source = AutoModelForCausalLM.from_pretrained(hf_folder, dtype=parallel.params_dtype)
    hf = source.config
    config = TransformerConfig(
        **vars(parallel),
        num_layers=hf.num_hidden_layers,
        hidden_size=hf.hidden_size,
        ffn_hidden_size=hf.intermediate_size,
        num_attention_heads=hf.num_attention_heads,
        num_query_groups=hf.num_key_value_heads,
        normalization="RMSNorm",
        layernorm_epsilon=hf.rms_norm_eps,
        gated_linear_unit=True,
        activation_func=F.silu,
        add_bias_linear=False,
        add_qkv_bias=True,
        hidden_dropout=0.0,
        attention_dropout=0.0,
    )
    model = GPTModel(
        config,
        get_gpt_decoder_block_spec(config, use_transformer_engine=False, normalization="RMSNorm"),
        vocab_size=hf.vocab_size + -hf.vocab_size % config.tensor_model_parallel_size,
        max_sequence_length=hf.max_position_embeddings,
        pre_process=parallel_state.is_pipeline_first_stage(),
        post_process=parallel_state.is_pipeline_last_stage(),
        position_embedding_type="rope",
    )
    weights = convert(source, model)
    for name, parameter in model.named_parameters():
        parameter.data.copy_(weights[name])
    return model


def shard(tensor: Tensor, dim: int = 0) -> Tensor:
    """This tensor-parallel rank's part."""
    parts = tensor.chunk(parallel_state.get_tensor_model_parallel_world_size(), dim)
    return parts[parallel_state.get_tensor_model_parallel_rank()]


def convert(source: PreTrainedModel, model: GPTModel) -> dict[str, Tensor]:
    """This rank's weights, under Megatron's names."""
    padding = (0, 0, 0, model.vocab_size - source.config.vocab_size)
    weights = {
        "embedding.word_embeddings.weight": shard(F.pad(source.model.embed_tokens.weight, padding)),
        "decoder.final_layernorm.weight": source.model.norm.weight,
        "output_layer.weight": shard(F.pad(source.lm_head.weight, padding)),
    }
    num_groups = source.config.num_key_value_heads
    for number, ours in enumerate(model.decoder.layers):  # each pipeline stage numbers its own from 0
        layer = source.model.layers[ours.layer_number - 1]
        attention, gate, up = layer.self_attn, layer.mlp.gate_proj.weight, layer.mlp.up_proj.weight
        qkv = attention.q_proj, attention.k_proj, attention.v_proj
        block = {
            "input_layernorm.weight": layer.input_layernorm.weight,
            "self_attention.linear_qkv.weight": shard(interleave([each.weight for each in qkv], num_groups)),
            "self_attention.linear_qkv.bias": shard(interleave([each.bias for each in qkv], num_groups)),
            "self_attention.linear_proj.weight": shard(attention.o_proj.weight, dim=1),
            "pre_mlp_layernorm.weight": layer.post_attention_layernorm.weight,
            "mlp.linear_fc1.weight": shard(torch.cat([gate, up])),
            "mlp.linear_fc2.weight": shard(layer.mlp.down_proj.weight, dim=1),
        }
        weights |= {f"decoder.layers.{number}.{name}": tensor for name, tensor in block.items()}
    return weights


def interleave(qkv: list[Tensor], num_groups: int) -> Tensor:
    """Megatron keeps each key and value head beside its queries: q q k v, q q k v, ..."""
    return torch.cat([tensor.unflatten(0, (num_groups, -1)) for tensor in qkv], dim=1).flatten(0, 1)
