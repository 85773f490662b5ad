"""Changes that only `identical` can see, and faults for shrink and bisect to find."""

import os

import torch.distributed as dist


def _there_and_back(module, factor):
    module.register_forward_hook(lambda module, args, output: output * factor / factor)


def by_two(model):
    _there_and_back(model.model.layers[2].mlp, 2)


def by_three(model):
    _there_and_back(model.model.layers[2].mlp, 3)


def by_three_on_rank_one(model):
    _there_and_back(model.model.layers[2].mlp, 3 if dist.get_rank() else 2)


def gradient_by_three(model):
    model.model.layers[1].mlp.up_proj.weight.register_hook(lambda gradient: gradient * 3 / 3)


def follow_the_hash_seed(model):
    """As code does that sums in the order of a set."""
    factor = 1 + hash("text") % 1_000_003 / 1_000_003
    _there_and_back(model.model.layers[2].mlp, factor)


def crash(model):
    os._exit(3)


def do_nothing(model):
    pass


def see_padding_beyond_first_replica(model):
    """It takes dp and padding."""
    from megatron.core import parallel_state

    def causal_only(module, args, kwargs):
        return (*args[:2], None, *args[3:]), kwargs

    if parallel_state.get_data_parallel_rank():
        model.register_forward_pre_hook(causal_only, with_kwargs=True)


def scale_by_knob(model):
    import knob

    model.model.layers[1].mlp.register_forward_hook(lambda module, args, output: output * knob.FACTOR)
