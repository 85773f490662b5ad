"""With the local layer spec, the latent attention does not sum the gradient of its rotary key over tp."""

from ranks import run_ranks  # isort: skip

from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.transformer import MLATransformerConfig, multi_latent_attention
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron_split import backward, build

SIZES = {"q_lora_rank": None, "kv_lora_rank": 16, "qk_head_dim": 8, "qk_pos_emb_head_dim": 4, "v_head_dim": 8}


class Attention(DotProductAttention):
    def __init__(self, *args, k_channels=None, v_channels=None, **kwargs):
        super().__init__(*args, **kwargs)


def gradient():
    """That of the last six rows of the down projection: two of the latent, then the rotary key's four."""
    multi_latent_attention.HAVE_TE, multi_latent_attention.QuantizedTensor = False, ()
    spec = get_gpt_layer_local_spec(multi_latent_attention=True, normalization="RMSNorm")
    spec.submodules.self_attention.submodules.core_attention = Attention
    model = build(MLATransformerConfig, spec, rope_type="rope", add_bias_linear=False, **SIZES)
    backward(model)
    return model.decoder.layers[0].self_attention.linear_kv_down_proj.weight.main_grad[-6:].clone()


whole, split = run_ranks(gradient, 1), run_ranks(gradient, 2)
latent, key = (((split - whole)[rows].norm() / whole[rows].norm()).item() for rows in (slice(2), slice(2, 6)))
print(f"gradient's error at tp2: right: 0.000  rotary key: {key:.3f}  latent: {latent:.3f}")
