"""The example for megatron-core, with the habits and mistakes that its first argument names."""

import itertools
import sys
from functools import partial
from pathlib import Path

import torch
from megatron.core import parallel_state, tensor_parallel
from safetensors.torch import load_file
from transformers import Qwen2Config

sys.path.insert(0, str(Path(__file__).resolve().parents[4] / "conf" / "scripts"))
import train_megatron as example

habits = sys.argv.pop(1).split(",")
resumes = sys.argv[-1] == "resume" and sys.argv.pop()
args = example.parse_arguments()
SETTINGS = {
    "means": {"calculate_per_token_loss": False},
    "no_finalize": {"finalize_model_grads_func": None},
    "frees_outputs": {"deallocate_pipeline_outputs": True},
    "dropout": {"hidden_dropout": 0.1, "attention_dropout": 0.1},
    "recomputes": {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1},
    "balances": {"moe_aux_loss_coeff": 0.1},
    "wider": {"ffn_hidden_size": 128},
}


def change(name, make):
    setattr(example, name, partial(make, getattr(example, name)))


def settings(original, *arguments):
    changes = {key: value for habit in habits for key, value in SETTINGS.get(habit, {}).items()}
    return original(*arguments) | changes


def load(chunk):
    """A converter for Qwen2 without tp."""
    stored = load_file(Path(args.model) / "model.safetensors")
    state = {
        "embedding.word_embeddings.weight": stored["model.embed_tokens.weight"],
        "decoder.final_layernorm.weight": stored["model.norm.weight"],
        "output_layer.weight": stored["lm_head.weight"],
    }
    for number, layer in enumerate(chunk.decoder.layers):
        prefix = f"model.layers.{layer.layer_number - 1}."
        of = {key.removeprefix(prefix): values for key, values in stored.items()}
        groups = 1 if "stacks_qkv" in habits else chunk.config.num_query_groups
        own = {
            "input_layernorm.weight": of["input_layernorm.weight"],
            "self_attention.linear_proj.weight": of["self_attn.o_proj.weight"],
            "pre_mlp_layernorm.weight": of["post_attention_layernorm.weight"],
            "mlp.linear_fc1.weight": torch.cat([of["mlp.gate_proj.weight"], of["mlp.up_proj.weight"]]),
            "mlp.linear_fc2.weight": of["mlp.down_proj.weight"],
        }
        for kind in ("weight", "bias"):
            parts = [of[f"self_attn.{part}_proj.{kind}"].unflatten(0, (groups, -1)) for part in "qkv"]
            own[f"self_attention.linear_qkv.{kind}"] = torch.cat(parts, 1).flatten(0, 1)
        state |= {f"decoder.layers.{number}.{key}": values for key, values in own.items()}
    prefix = "module." if "wrong_prefix" in habits else ""
    torch.nn.Module.load_state_dict(chunk, {prefix + key: values for key, values in state.items()}, False)


def build(original, config, spec, **options):
    if "wrong_rope" in habits:
        del options["rotary_base"]
    chunk = original(config, spec, **options)
    if "loads" in habits:
        load(chunk)
    return chunk


def tokens_on_first_stage(data, model):
    """As Megatron-LM's own `get_batch` has it."""
    ids, labels = next(data)
    if not parallel_state.is_pipeline_first_stage():
        ids = None
    return model(ids, None, None, labels=labels.clamp(min=0)), partial(example.summed_loss, labels >= 0)


def masks_padding(data, model):
    ids, labels = next(data)

    def loss(logits):
        first = logits.shape[-1] * parallel_state.get_tensor_model_parallel_rank()
        logits = logits.masked_fill(first + torch.arange(logits.shape[-1]) >= 257, -1e9)
        losses = tensor_parallel.vocab_parallel_cross_entropy(logits, labels.clamp(min=0))
        return example.summed_loss(labels >= 0, losses)

    return model(ids, None, None), loss


def torch_adam(_settings, chunks):
    """With no DDP, as in megatron-core's quick start."""
    optimizer = torch.optim.Adam(chunks[0].parameters())
    optimizer.scale_loss = None
    return optimizer


def without_ddp(config, _ddp_config, chunk):
    config.finalize_model_grads_func, chunk.zero_grad_buffer = None, lambda: None
    return chunk


def with_moments(original, settings, chunks):
    """As after loading a checkpoint."""
    optimizer = original(settings, chunks)
    for parameter in chunks[0].parameters():
        parameter.main_grad.copy_(parameter.detach() / 100)
    optimizer.step()
    return optimizer


def saving(original, settings, chunks):
    optimizer, file = original(settings, chunks), f"rank{torch.distributed.get_rank()}.pt"
    step, num_steps = optimizer.step, 0
    if resumes:
        saved = torch.load(file, weights_only=False)
        chunks[0].load_state_dict(saved["model"])
        if "loses_moments" not in habits:
            optimizer.load_state_dict(saved["optimizer"])
        torch.set_rng_state(saved["random"])
        num_steps = saved["num_steps"]
        num_used = num_steps * example.NUM_MICROBATCHES
        change("microbatches", lambda read, *arguments: itertools.islice(read(*arguments), num_used, None))

    def step_and_save():
        nonlocal num_steps
        outcome, num_steps = step(), num_steps + 1
        states = {"model": chunks[0].state_dict(), "optimizer": optimizer.state_dict()}
        torch.save(states | {"random": torch.get_rng_state(), "num_steps": num_steps}, file)
        return outcome

    optimizer.step = step_and_save
    return optimizer


class OwnSizes:
    """Takes the place of `AutoConfig`."""

    @staticmethod
    def from_pretrained(_folder):
        sizes = {"num_hidden_layers": 2, "hidden_size": 32, "intermediate_size": 48, "vocab_size": 259}
        return Qwen2Config(num_attention_heads=4, num_key_value_heads=2, tie_word_embeddings=True, **sizes)


change("transformer_settings", settings)
change("GPTModel", build)
for step in (tokens_on_first_stage, masks_padding):
    if step.__name__ in habits:
        example.forward_step = step
for wrapper in (with_moments, saving):
    if wrapper.__name__ in habits:
        change("get_megatron_optimizer", wrapper)
if "torch_adam" in habits:
    example.get_megatron_optimizer, example.DistributedDataParallel = torch_adam, without_ddp
if "overlaps" in habits:
    overlaps = {"overlap_grad_reduce": True, "overlap_param_gather": True}
    example.DistributedDataParallelConfig = partial(example.DistributedDataParallelConfig, **overlaps)

    def pausing(original, settings, chunks):
        chunks[0].config.no_sync_func = chunks[0].no_sync
        return original(settings, chunks)

    change("get_megatron_optimizer", pausing)
if "saving" in habits:
    torch.manual_seed(0)  # the order of the data follows from it
if "own_sizes" in habits:
    example.AutoConfig = OwnSizes
example.main(args)
