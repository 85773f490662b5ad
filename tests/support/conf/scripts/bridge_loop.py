"""Fine-tunes a checkpoint at tp4, in a loop of its own around a model from `AutoBridge`."""

import sys

import torch
from megatron.bridge import AutoBridge
from megatron.core.distributed import DistributedDataParallelConfig, finalize_model_grads
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer

provider = AutoBridge.from_hf_pretrained(sys.argv[1]).to_megatron_provider()
provider.tensor_model_parallel_size = 4
provider.finalize()
ddp_config = DistributedDataParallelConfig(grad_reduce_in_fp32=True)
(model,) = provider.provide_distributed_model(ddp_config=ddp_config)
settings = OptimizerConfig(lr=1e-3, bf16=provider.bf16, params_dtype=provider.params_dtype)
optimizer = get_megatron_optimizer(settings, [model])
generator = torch.Generator().manual_seed(0)
for _ in range(10):
    ids = torch.randint(provider.vocab_size, (2, 33), generator=generator).cuda()
    model.zero_grad_buffer()
    optimizer.zero_grad()
    model(ids[:, :-1], None, None, labels=ids[:, 1:]).mean().backward()
    finalize_model_grads([model])
    optimizer.step()
