"""A fault that is planted inside litgpt."""


def forget_lora_scale():
    """Its attention's adapter is added at full size, whatever `lora_alpha` says."""
    from litgpt.lora import LoRAQKVLinear

    forward = LoRAQKVLinear.forward

    def unscaled(layer, hidden):
        scale, layer.scaling = layer.scaling, 1.0
        output = forward(layer, hidden)
        layer.scaling = scale
        return output

    LoRAQKVLinear.forward = unscaled
