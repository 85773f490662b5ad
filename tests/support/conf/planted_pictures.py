"""Faults around a vision tower, and their healthy twins."""

import torch


def _shift_picture_positions(model, shift):
    exact = model.model.get_vision_position_ids
    model.model.get_vision_position_ids = lambda start, *rest, **more: exact(start + shift, *rest, **more)


def positions_off_by_one(model):
    _shift_picture_positions(model, 1)


def positions_as_they_are(model):
    _shift_picture_positions(model, 0)


def projector_not_reduced(model):
    names = [name for name, _ in model.named_parameters() if "projector" in name]
    torch.nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, names)


def nothing_left_out_of_ddp(model):
    torch.nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, [])


def tower_without_windows(model):
    model.model.visual.fullatt_block_indexes = [0, 1]
