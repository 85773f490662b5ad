"""vLLM's wheel has the Python of its CPU platform, and none of that platform's compiled operators."""

from dataclasses import replace
from typing import Any

from runners.backends.server.on_cpu.witness import stand_in
from runners.base.imports import after_import


def prepare() -> None:
    @after_import("vllm._cpu_ops")
    def replace_operators(operators: Any) -> None:
        import torch

        from runners.backends.server.on_cpu import vllm_kernels

        torch.ops._C.init_cpu_memory_env = lambda _nodes: None
        operators.cpu_attn_get_scheduler_metadata = lambda **_: None
        operators.cpu_attn_reshape_and_cache = vllm_kernels.store_in_cache
        operators.cpu_attention_with_kv_cache = vllm_kernels.attend
        operators.cpu_prepack_moe_weight = lambda weight, _isa: weight
        operators.cpu_fused_moe = vllm_kernels.run_experts

    @after_import("vllm.v1.attention.backends.cpu_attn")
    def admit_any_head(attention: Any) -> None:
        attention.CPUAttentionBackend.get_supported_head_sizes = classmethod(lambda _backend: [])

    @after_import("vllm.model_executor.layers.fused_moe.experts.cpu_moe")
    def admit_any_expert(experts: Any) -> None:
        experts.CPUUnquantizedExperts.output_alignment = 1

    @after_import("vllm.v1.sample.ops.topk_topp_sampler")
    def cut_in_torch(sampler: Any) -> None:
        def cut(*logits_k_p: Any) -> Any:
            stand_in("cpu_topk_topp_exact")
            return sampler.apply_top_k_top_p_pytorch(*logits_k_p)  # vLLM's own

        sampler.apply_top_k_top_p_cpu = cut

    @after_import("triton.runtime.interpreter")
    def skip_overflow_tests(interpreter: Any) -> None:
        """They take a quarter of the time, and only Triton's debug mode reads their result."""
        builder = interpreter.interpreter_builder
        builder.options = replace(builder.options, sanitize_overflow=False)
