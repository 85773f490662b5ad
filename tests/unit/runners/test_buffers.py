import random
from pathlib import Path

import pytest
import torch

from runners.jobs import footprint
from runners.judge.reference.models.fp64 import StayInFloat64
from runners.observe.buffers import Buffers


@pytest.fixture(params=[0, 1 << 20], ids=["files", "memory"])
def buffers(request, monkeypatch, tmp_path):
    sizes = footprint.Footprint(kept_bytes=request.param, idle_bytes=1 << 14, least_spilled_bytes=1 << 10)
    monkeypatch.setattr(footprint, "FOOTPRINT", sizes)
    buffers = Buffers()
    buffers.folder = tmp_path
    return buffers


def test_a_buffer_is_used_again_only_when_its_last_view_is_gone(buffers):
    tensor = buffers.empty((32, 32), torch.float32)
    address, row = tensor.data_ptr(), tensor[3].detach().view(torch.int32)
    del tensor
    other = buffers.empty((32, 32), torch.float32)
    assert other.data_ptr() != address
    del row
    assert buffers.empty((30, 16), torch.float64).data_ptr() == address


def test_no_tensor_is_overwritten_by_a_later_one(buffers):
    draw, held = random.Random(0), {}
    for number in range(500):
        dtype = draw.choice([torch.float32, torch.float64, torch.int16])
        held[number] = buffers.empty((draw.randint(1, 40), 64), dtype).fill_(number)[1:]
        if draw.random() < 0.8:
            del held[draw.choice(list(held))]
    assert len(held) > 50
    assert all((tensor == number).all() for number, tensor in held.items())


def test_a_buffer_has_its_shape_within_the_truths_forward_pass(buffers):
    with StayInFloat64():
        tensor = buffers.empty((32, 32), torch.float32)
    assert (tensor.shape, tensor.dtype) == ((32, 32), torch.float32)


def test_idle_files_are_given_back(monkeypatch, tmp_path):
    sizes = footprint.Footprint(kept_bytes=0, idle_bytes=1 << 14, least_spilled_bytes=1 << 10)
    monkeypatch.setattr(footprint, "FOOTPRINT", sizes)
    buffers = Buffers()
    buffers.folder = tmp_path
    tensors = [buffers.empty((1 << 12,), torch.uint8) for _ in range(20)]
    tensors = [buffers.empty((1 << 10,), torch.uint8)]
    tensors.append(buffers.empty((1 << 16,), torch.uint8))
    assert Path("/proc/self/maps").read_text().count(str(tmp_path)) == 4 + len(tensors)
    assert not list(tmp_path.iterdir())
