"""A fault inside Megatron Bridge."""

from runners.base.imports import after_import


def swap_keys_and_values():
    """Its conversion from Hugging Face puts the keys' weights where the values' belong."""

    @after_import("megatron.bridge.models.conversion.param_mapping")
    def plant(mapping):
        merge = mapping.merge_qkv_weights
        mapping.merge_qkv_weights = lambda config, query, key, value: merge(config, query, value, key)
