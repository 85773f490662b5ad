"""Pretrains a Llama, Qwen2 or Mixtral from scratch on plain megatron-core, with its local layers."""

import argparse
import os
import random
from functools import partial

import torch
import torch.distributed as dist
import torch.nn.functional as F
from chats import tokenized
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import Float16Module
from transformers import AutoConfig, AutoTokenizer

NUM_ROWS, LENGTH, NUM_MICROBATCHES = 2, 64, 4


def parse_arguments():
    parser = argparse.ArgumentParser()
    parser.add_argument("--model", help="a folder with a config.json and a tokenizer")
    parser.add_argument("--dtype", default="float32")
    for size in ("tp", "pp", "vp", "ep"):
        parser.add_argument(f"--{size}", type=int, default=1)
    parser.add_argument("--sp", default="false", choices=["true", "false"])
    parser.add_argument("--zero", type=int, default=0, choices=[0, 1], help="1 is the distributed optimizer")
    return parser.parse_args()


def transformer_settings(args, hf):
    dtype = getattr(torch, args.dtype)
    settings = {
        "num_layers": hf.num_hidden_layers,
        "hidden_size": hf.hidden_size,
        "ffn_hidden_size": hf.intermediate_size,
        "num_attention_heads": hf.num_attention_heads,
        "num_query_groups": hf.num_key_value_heads,
        "kv_channels": getattr(hf, "head_dim", None),
        "normalization": "RMSNorm",
        "layernorm_epsilon": hf.rms_norm_eps,
        "gated_linear_unit": True,
        "activation_func": F.silu,
        "add_bias_linear": False,
        "add_qkv_bias": hf.model_type == "qwen2",
        "init_method_std": hf.hidden_size**-0.5,
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
        "tensor_model_parallel_size": args.tp,
        "pipeline_model_parallel_size": args.pp,
        "virtual_pipeline_model_parallel_size": args.vp if args.vp > 1 else None,
        "expert_model_parallel_size": args.ep,
        "sequence_parallel": args.sp == "true",
        # At pp2, batched sends swap an interleaved schedule's activations and gradients.
        "overlap_p2p_comm": args.vp > 1,
        "batch_p2p_comm": args.vp == 1,
        "params_dtype": dtype,
        "pipeline_dtype": dtype,
        "bf16": dtype == torch.bfloat16,
        "fp16": dtype == torch.float16,
        # The gradients are summed, and then divided by the number of labels on all ranks.
        "calculate_per_token_loss": True,
        "finalize_model_grads_func": finalize_model_grads,
    }
    if hf.model_type == "mixtral":
        settings["num_moe_experts"] = hf.num_local_experts
        settings["moe_router_topk"] = hf.num_experts_per_tok
    return settings


class Norm:
    """The local spec's own norm refuses sp, under which `finalize_model_grads` sums a marked gradient."""

    def __new__(cls, config, hidden_size, eps):
        norm = torch.nn.RMSNorm(hidden_size, eps)
        norm.weight.sequence_parallel = config.sequence_parallel
        return norm


def build_chunk(config, hf, stage):
    spec = get_gpt_decoder_block_spec(config, False, "RMSNorm", vp_stage=stage)
    spec.layer_norm = Norm
    for layer in spec.layer_specs:
        layer.submodules.input_layernorm = layer.submodules.pre_mlp_layernorm = Norm
    chunk = GPTModel(
        config,
        spec,
        vocab_size=hf.vocab_size + -hf.vocab_size % config.tensor_model_parallel_size,
        max_sequence_length=LENGTH,
        pre_process=parallel_state.is_pipeline_first_stage(ignore_virtual=False, vp_stage=stage),
        post_process=parallel_state.is_pipeline_last_stage(ignore_virtual=False, vp_stage=stage),
        share_embeddings_and_output_weights=hf.tie_word_embeddings,
        position_embedding_type="rope",
        rotary_base=hf.rope_parameters["rope_theta"],
        rope_scaling=hf.rope_parameters["rope_type"] == "llama3",
        rope_scaling_factor=hf.rope_parameters.get("factor", 1.0),
        vp_stage=stage,
    ).cuda()
    return Float16Module(config, chunk) if config.bf16 or config.fp16 else chunk


def microbatches(rows, seed):
    """Tokens, and the next token of each that is part of an answer. Padding has no label."""
    rows = random.Random(seed).sample(rows, len(rows))
    rows = rows[parallel_state.get_data_parallel_rank() :: parallel_state.get_data_parallel_world_size()]
    for first in range(0, len(rows), NUM_ROWS):
        batch = rows[first : first + NUM_ROWS]
        ids = [(row["input_ids"] + [0] * LENGTH)[:LENGTH] for row in batch]
        labels = [(row["labels"][1:] + [-100] * LENGTH)[:LENGTH] for row in batch]
        yield torch.tensor(ids, device="cuda"), torch.tensor(labels, device="cuda")


def forward_step(data, model):
    ids, labels = next(data)
    positions = torch.arange(LENGTH, device="cuda").expand_as(ids)
    losses = model(ids, positions, None, labels=labels.clamp(min=0))
    return losses, partial(summed_loss, labels >= 0)


def summed_loss(has_label, losses):
    total = (losses * has_label).sum()
    return total, has_label.sum().int(), {"loss": total.item() / has_label.sum().item()}


def main(args):
    torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    dist.init_process_group("nccl")
    # All ranks need one seed, from which Megatron derives those of its tp ranks.
    seed = torch.randint(1, 2**30, (), device="cuda")
    dist.broadcast(seed, 0)
    hf = AutoConfig.from_pretrained(args.model)
    config = TransformerConfig(**transformer_settings(args, hf))
    parallel_state.initialize_model_parallel(
        args.tp, args.pp, config.virtual_pipeline_model_parallel_size, expert_model_parallel_size=args.ep
    )
    tensor_parallel.model_parallel_cuda_manual_seed(
        seed.item() + 100 * parallel_state.get_pipeline_model_parallel_rank()
    )
    is_sharded = args.zero == 1
    ddp_config = DistributedDataParallelConfig(grad_reduce_in_fp32=True, use_distributed_optimizer=is_sharded)
    stages = range(args.vp) if args.vp > 1 else [None]
    chunks = [DistributedDataParallel(config, ddp_config, build_chunk(config, hf, stage)) for stage in stages]
    settings = OptimizerConfig(
        lr=1e-3,
        weight_decay=0.1,
        clip_grad=1.0,
        use_distributed_optimizer=is_sharded,
        params_dtype=config.params_dtype,
        bf16=config.bf16,
        fp16=config.fp16,
        initial_loss_scale=64,
    )
    optimizer = get_megatron_optimizer(settings, chunks)
    config.grad_scale_func = optimizer.scale_loss
    rows = tokenized(AutoTokenizer.from_pretrained(args.model))
    data = [microbatches(rows, seed.item()) for _ in chunks]

    for _ in range(
        len(rows) // (NUM_ROWS * NUM_MICROBATCHES * parallel_state.get_data_parallel_world_size())
    ):
        for chunk in chunks:
            chunk.zero_grad_buffer()
        optimizer.zero_grad()
        reports = get_forward_backward_func()(
            forward_step_func=forward_step,
            data_iterator=data,
            model=chunks,
            num_microbatches=NUM_MICROBATCHES,
            seq_length=LENGTH,
            micro_batch_size=NUM_ROWS,
        )
        optimizer.step()
        if reports:
            print(reports[-1])


if __name__ == "__main__":
    main(parse_arguments())
