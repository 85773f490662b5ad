"""Points megatron-core's CUDA device references at the CPU. No maths and no collective is replaced.

This patches torch in the whole process, so only CPU ranks that run Megatron call it.
"""

import functools
import sys
from typing import Any

import torch
from megatron.core.models.common.embeddings.yarn_rotary_pos_embedding import YarnRotaryEmbedding
from megatron.core.tensor_parallel import random as megatron_random
from megatron.core.transformer.moe import token_dispatcher

from runners.backends.hooks.cuda_on_cpu import redirect_torch_cuda


@functools.cache
def redirect_cuda_to_cpu() -> None:
    redirect_torch_cuda()
    # With the CPU's generator in place of CUDA's, Megatron's RNG tracker works unchanged.
    megatron_random._set_cuda_rng_state = lambda state, *_args, **_kwargs: torch.set_rng_state(state)
    # The latent attention drops `use_cpu_initialization`, so its YaRN would enter a CUDA device.
    yarn = YarnRotaryEmbedding
    yarn.__init__ = functools.partialmethod(yarn.__init__, use_cpu_initialization=True)
    _report_cuda_types_to_optimizers()
    # The MoE dispatcher needs its split sizes as numpy arrays, but `maybe_move_tensor_to_cpu` converts only
    # CUDA tensors.
    token_dispatcher.maybe_move_tensor_to_cpu = _already_on_cpu
    # Megatron's small fused functions would take longer to compile than the whole cell to run.
    torch.compiler.set_stance("force_eager")


def _report_cuda_types_to_optimizers() -> None:
    """Make `Tensor.type()` return CUDA type names when it is called from `megatron.core.optimizer`.

    Those optimizers classify parameters by comparing `type()` with names such as "torch.cuda.FloatTensor".
    """
    real_type = torch.Tensor.type

    def type_name(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        answer = real_type(tensor, *args, **kwargs)
        if not isinstance(answer, str):
            return answer
        is_optimizer = sys._getframe(1).f_globals["__name__"].startswith("megatron.core.optimizer")
        return answer.replace("torch.", "torch.cuda.") if is_optimizer else answer

    torch.Tensor.type = type_name


def _already_on_cpu(tensor: Any, as_numpy: bool = False, record_stream: bool = False) -> Any:
    return tensor.numpy() if as_numpy and isinstance(tensor, torch.Tensor) else tensor
