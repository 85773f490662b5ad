"""Patches that each undo one known fault of PaddleFormers, and nothing else."""

import paddle
from paddleformers.nn.pp_model import EmbeddingPipe
from paddleformers.transformers.llama.modeling import LlamaRotaryEmbedding


def use_llama_rope_in_pipeline(model: paddle.nn.Layer) -> None:
    """The pipeline's generic RoPE reads only `rope_theta`. Llama's own reads `rope_parameters`."""
    for layer in model.sublayers():
        if isinstance(layer, EmbeddingPipe):
            layer.rotary_emb = LlamaRotaryEmbedding(layer.config)
