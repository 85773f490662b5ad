"""Stands in for Apex's extension of that name, which Megatron asks whether a shape suits the kernel."""


def get_batch_per_block(_queries, _keys, _rows, _heads):
    return 8
