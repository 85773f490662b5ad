"""Three faults of PaddleFormers' Llama: its pipeline's RoPE, its padding token, and its rule for head sizes.

Run it with the interpreter that `make paddle` builds.
"""

import paddle
from paddleformers.nn.pp_model import EmbeddingPipe
from paddleformers.transformers.llama.configuration import LlamaConfig
from paddleformers.transformers.llama.modeling import LlamaForCausalLMPipe, LlamaModel

SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "vocab_size": 50}
TOKENS = paddle.arange(8)[None]


def pipeline_rope_error(**rope):
    config = LlamaConfig(num_hidden_layers=1, rope_parameters=rope, **SIZES)
    # The first stage, built as the pipeline builds it.
    stage = EmbeddingPipe(config, rotary_emb_cls=LlamaForCausalLMPipe._rotary_emb_cls)
    hidden, *_, found = stage((TOKENS, None, TOKENS))
    right = paddle.stack(LlamaModel(config).rotary_emb(hidden, TOKENS))
    return (found - right).abs().max().item()


def embedding_of_token_5(pad_token_id):
    embedding = LlamaModel(LlamaConfig(num_hidden_layers=1, pad_token_id=pad_token_id, **SIZES)).embed_tokens
    embedding.weight.set_value(paddle.ones_like(embedding.weight))
    return embedding(TOKENS)[0, 5].mean().item()


def takes_head_size(size):
    try:
        LlamaModel(LlamaConfig(num_hidden_layers=1, head_dim=size, **SIZES))
    except AssertionError:
        return False
    return True


scaled = pipeline_rope_error(rope_type="linear", rope_theta=1e4, factor=4.0)
theta, plain = (pipeline_rope_error(rope_type="default", rope_theta=theta) for theta in (5e5, 1e4))
print(f"the pipeline's RoPE is off by: scaled: {scaled:.3f}  other theta: {theta:.3f}  plain: {plain:.3f}")
padding, other = embedding_of_token_5(5), embedding_of_token_5(None)
print(f"a row of ones is embedded as: padding token: {padding:.3f}  other token: {other:.3f}")
print(f"2 heads in a hidden size of 32 are taken: of 32: {takes_head_size(32)}  of 16: {takes_head_size(16)}")
