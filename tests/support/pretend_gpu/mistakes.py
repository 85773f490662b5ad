"""Device mistakes in matrix's own code, each harmless on a CPU. A backend of the same name plants one."""

import json
from types import SimpleNamespace

import torch


def batch_left_on_host():
    from runners.models.batch import Microbatch

    Microbatch.to = lambda microbatch, device: microbatch


def mask_made_on_host():
    from runners.backends.megatron import observe

    observe.without_padded_vocabulary = lambda logits, vocab_size: logits.float().masked_fill(
        torch.arange(logits.shape[-1]) >= vocab_size, -1e9
    )


def messages_not_staged():
    from runners.backends.rank import job as rank

    rank.stage_through_host = lambda: None


def pieces_left_on_gpu():
    from runners.observe import sink

    sink.spill = SimpleNamespace(
        keep=lambda tensor: tensor.detach().clone(memory_format=torch.contiguous_format)
    )


def tf32_in_ranks_alone():
    torch.backends.cuda.matmul.allow_tf32 = True


_BY_BACKEND_AND_JOB = {
    ("tf32_in_ranks_alone", "rank"): tf32_in_ranks_alone,
    ("batch_left_on_host", "rank"): batch_left_on_host,
    ("mask_made_on_host", "rank"): mask_made_on_host,
    ("messages_not_staged", "rank"): messages_not_staged,
    ("reference_left_on_gpu", "reference"): pieces_left_on_gpu,
    ("judge_left_on_gpu", "judge"): pieces_left_on_gpu,
}


def planting(main):
    def plant_and_run(spec):
        job = json.loads(spec.read_bytes())
        backend = job["cell"]["backend"]["name"] if "cell" in job else None
        # A reference knows no backend, so it goes by the input, which no other cell here has.
        if job["kind"] == "reference" and job["spec"]["input"]["rows"] == "packed":
            backend = "reference_left_on_gpu"
        if plant := _BY_BACKEND_AND_JOB.get((backend, job["kind"])):
            plant()
        return main(spec)

    return plant_and_run
