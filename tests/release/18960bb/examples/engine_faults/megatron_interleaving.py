"""At pp2, interleaved training with batched sends swaps activations and gradients."""

from ranks import run_ranks  # isort: skip

import torch
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron_small import build_chunks


def training_against_inference(batched):
    chunks = build_chunks(pp=2, vp=2, pipeline_dtype=torch.float32, batch_p2p_comm=batched)
    microbatches = torch.randint(50, (4, 1, 8), generator=torch.Generator().manual_seed(0))

    def forward(data, model):
        return model(next(data), torch.arange(8)[None], None), lambda logits: (
            logits.mean(),
            logits.detach().clone(),
        )

    inferred, trained = (
        get_forward_backward_func()(
            forward_step_func=forward,
            data_iterator=[iter(microbatches) for _ in chunks],
            model=chunks,
            num_microbatches=4,
            seq_length=8,
            micro_batch_size=1,
            forward_only=forward_only,
        )
        for forward_only in (True, False)
    )
    return max(
        ((one - other).abs().max().item() for one, other in zip(inferred, trained, strict=True)), default=0
    )


batched, apart = (run_ranks(training_against_inference, 2, flag) for flag in (True, False))
print(f"logits in training against inference: right: 0.000  default: {batched:.3f}  unbatched: {apart:.3f}")
