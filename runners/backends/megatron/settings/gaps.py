"""Names the traits of a model that Megatron's GPTModel cannot express. Imports no torch."""

from collections.abc import Iterator

from runners.backends.megatron.families import FAMILIES
from runners.backends.megatron.families.family import Family
from runners.backends.megatron.settings.rope import rope_gaps
from runners.backends.megatron.settings.translate import ACTIVATIONS, OUTPUTS, biases, is_latent
from runners.obstacles import Unjudged
from runners.traits import ConfigFields, Traits

# HF config fields that reach Megatron through the traits or the parameters, or do not change the maths.
_COVERED = """
    vocab_size hidden_size intermediate_size n_inner num_hidden_layers num_attention_heads
    num_key_value_heads head_dim max_position_embeddings tie_word_embeddings rope_parameters
    attention_bias mlp_bias sliding_window use_sliding_window max_window_layers layer_types
    num_local_experts num_experts num_experts_per_tok moe_intermediate_size norm_topk_prob
    decoder_sparse_step mlp_only_layers output_router_logits router_aux_loss_coef
    initializer_range use_cache pad_token_id bos_token_id eos_token_id
""".split()  # noqa: SIM905 (a list literal would take thirty lines)


def find_gaps(traits: Traits) -> Iterator[str]:
    """What Megatron lacks comes first. The rest, which only matrix's tables lack, is `Unjudged`."""
    if not (family := FAMILIES.get(traits.model_type)):
        yield Unjudged(f"the family {traits.model_type} (docs/models.md lists those that have a table)")
        return
    values = traits.config.values
    yield from rope_gaps(traits, is_latent(traits))
    biased = biases(family, traits)
    if len({biased[module] for module in OUTPUTS if module in biased}) > 1:
        yield "a bias on only one of the attention output and the MLP"
    if traits.experts_per_token == 1 and values.get("norm_topk_prob", True):
        yield "normalised routing to one expert"
    if is_latent(traits) and traits.num_kv_heads != traits.num_heads:
        yield "a latent attention with fewer KV heads than heads"
    yield from family.gaps(values)
    if "activation_func" not in family.constants and values.get(family.activation) not in ACTIVATIONS:
        yield Unjudged(f"{family.activation}={values.get(family.activation)}")
    yield from map(Unjudged, _unmapped_fields(traits.config, family))


def _unmapped_fields(config: ConfigFields, family: Family) -> Iterator[str]:
    known = {*_COVERED, *family.fields.values(), family.activation, *family.harmless}
    known |= {stored for alias, stored in config.aliases.items() if alias in known}
    yield from (f"{name}={config.values.get(name)}" for name in config.changed if name not in known)
    if config.values.get("is_causal") is False:
        yield "is_causal=false"
