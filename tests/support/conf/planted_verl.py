"""A fault that is planted inside verl."""


def forget_ulysses_gradient_scale():
    """FSDP averages over the ranks of a row, and the gather's backward pass no longer makes up for that."""
    from verl.utils.ulysses import Gather

    backward = Gather.backward

    def unscaled(context, gradient):
        context.grad_scaler = False
        return backward(context, gradient)

    Gather.backward = staticmethod(unscaled)
