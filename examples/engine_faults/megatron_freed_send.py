"""With overlapped sends, `deallocate_pipeline_outputs` frees an activation that has not been sent yet."""

from ranks import run_ranks  # isort: skip

import time

import torch
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron_small import build_chunks


def freed_against_kept(deallocate):
    sends = {"overlap_p2p_comm": True, "batch_p2p_comm": False}
    chunks = build_chunks(pp=2, vp=2, pipeline_dtype=torch.float32, **sends)
    microbatches = torch.randint(50, (4, 1, 8), generator=torch.Generator().manual_seed(0))

    def forward(data, model):
        if torch.distributed.get_rank() == 1:
            time.sleep(0.2)  # a slow stage, so that the other's send is still waiting
        return model(next(data), torch.arange(8)[None], None), lambda logits: (
            logits.mean(),
            logits.detach().clone(),
        )

    def train(frees):
        chunks[0].config.deallocate_pipeline_outputs = frees
        return get_forward_backward_func()(
            forward_step_func=forward,
            data_iterator=[iter(microbatches) for _ in chunks],
            model=chunks,
            num_microbatches=4,
            seq_length=8,
            micro_batch_size=1,
        )

    pairs = zip(train(False), train(deallocate), strict=True)
    return max(((kept - other).abs().max().nan_to_num(torch.inf).item() for kept, other in pairs), default=0)


freed, kept = (run_ranks(freed_against_kept, 2, flag) for flag in (True, False))
print(f"logits off by: right: 0.000  deallocated: {freed:.3f}  kept: {kept:.3f}")
