"""A fault that is planted inside Axolotl."""


def shrink_gradient_through_output_projection():
    """The fused layer's own backward pass gives its input 2% too little, which the known fault could hide."""
    from axolotl.kernels.lora import LoRA_O

    backward = LoRA_O.backward

    def shrunk(context, gradient):
        of_input, *others = backward(context, gradient)
        return 0.98 * of_input, *others

    LoRA_O.backward = staticmethod(shrunk)
