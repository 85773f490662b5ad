"""Starts CPU ranks for the scripts in this folder, which use no part of matrix's checker."""

import multiprocessing
import os
import sys
import tempfile

os.environ.update(CUDA_VISIBLE_DEVICES="", DS_ACCELERATOR="cpu", OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")

import torch
import torch.distributed as dist


def run_ranks(function, num_ranks, *arguments):
    """Returns what the function returns on the last rank."""
    context = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as folder:
        ranks = [
            context.Process(target=_rank, args=(function, arguments, rank, num_ranks, folder))
            for rank in range(num_ranks)
        ]
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join()
        return torch.load(f"{folder}/{num_ranks - 1}.pt")


def _rank(function, arguments, rank, num_ranks, folder):
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # the engines' chatter
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(num_ranks))
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=num_ranks)
    torch.manual_seed(0)
    torch.save(function(*arguments), f"{folder}/{rank}.pt")
    dist.barrier()


def start_deepspeed():
    import deepspeed

    deepspeed.ops.__compatible_ops__ = {"deepspeed_shm_comm": False}  # skips a minute of compiling
    deepspeed.get_accelerator().is_fp16_supported = lambda: True
    deepspeed.init_distributed("gloo")
