"""Gives one name to each of the model's tensors, whichever framework and layer spec saved it."""

import re

# NeMo 2 saves the model under the names of the modules that wrap it.
_WRAPPERS = re.compile(r"^((module|model)\.)+")
_MODEL_KEYS = ("embedding.", "decoder.", "output_layer.")
_TRAINING_STATE = re.compile(r"optimizer|rng_state|rerun_state|_extra_state")
# The local spec names each norm as part of the linear layer that Transformer Engine fuses it into.
# That engine's own spec does so only where it really fuses the norm, which it cannot do before a router.
FUSED_NORMS = {
    "self_attention.linear_qkv.layer_norm_": "input_layernorm.",
    "mlp.linear_fc1.layer_norm_": "pre_mlp_layernorm.",
}


def plain_key(key: str) -> str:
    key = _WRAPPERS.sub("", key)
    for fused, plain in FUSED_NORMS.items():
        key = key.replace(fused, plain)
    return key


def is_model_key(key: str) -> bool:
    return plain_key(key).startswith(_MODEL_KEYS)


def is_training_state(key: str) -> bool:
    return bool(_TRAINING_STATE.search(key))
