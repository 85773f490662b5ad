"""vLLM's server, as of 0.36.0."""

import base64
import io
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from runners.backends.server.completions import CompletionsServer
from runners.backends.server.engine import Answer, on_first_rank
from runners.errors import UsageError

_ADAPTER = "adapter"
_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)  # that --max-lora-rank takes
_SMALL_CACHE = 1 << 26


class VllmServer(CompletionsServer):
    engine = "vllm"
    cache_off_flag = "--no-enable-prefix-caching"

    def options(self) -> dict[str, object]:
        options: dict[str, object] = {"enable_prompt_tokens_details": True}
        if rank := self.adapter_rank:
            options |= {"enable_lora": True, "max_lora_rank": next((n for n in _RANKS if n >= rank), rank)}
        if self.setup.traits.routers and self.has_cache:  # it keeps the routing in that cache
            options["enable_return_routed_experts"] = True
        if not self.is_on_cpu:
            return options | {"enable_sleep_mode": self.setup.cell.backend.sleeps}
        return options | {
            "enforce_eager": True,
            "compilation_config": {"custom_ops": ["none"]},  # its own layers in plain torch
            "kernel_config": {"enable_jit_warmup": False},
            "block_size": 32,
            "max_model_len": self.longest_sequence,
            "max_num_seqs": self.num_prompts,
            "kv_cache_memory_bytes": max(_SMALL_CACHE, self._cache_bytes()),
        }

    def _cache_bytes(self) -> int:
        """Room for all sequences at once, were each head's keys and values its own."""
        traits = self.setup.traits
        numbers = 4 * traits.num_layers * traits.hidden_size * self.num_prompts * self.longest_sequence
        return numbers * self.setup.cell.dtype.num_bytes

    def environment(self) -> dict[str, str]:
        variables = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"} if self.adapter_rank else {}
        if not self.is_on_cpu:
            return variables
        return variables | {
            "VLLM_TARGET_DEVICE": "cpu",
            "VLLM_CPU_CI_ENV": "1",  # no compiling, and no warm-up
            "VLLM_CPU_OMP_THREADS_BIND": "nobind",
            "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # one rank then needs no process of its own
        }

    def read(self, reply: Any) -> Answer:
        encoded = reply["choices"][0].get("routed_experts")
        experts = np.load(io.BytesIO(base64.b64decode(encoded))) if encoded else None
        return replace(super().read(reply), experts=experts)

    @on_first_rank
    def update_weights(self, folder: Path) -> None:
        """These routes exist only under VLLM_SERVER_DEV_MODE."""
        reload = {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}}
        with self.watching("while it updated its weights"):
            sleeps = self.goes_to_sleep()
            if sleeps:
                self.client.ask("/sleep?level=2", {})
                self.client.ask("/wake_up?tags=weights", {})
            self.client.ask("/collective_rpc", reload)
            if sleeps:
                self.client.ask("/wake_up", {})
            self.flush_cache()

    @on_first_rank
    def update_adapter(self, folder: Path) -> None:
        with self.watching("while it loaded the adapter"):
            if self.has_adapter and self.goes_to_sleep():
                self.client.ask("/sleep?level=1", {})  # level 2 would drop the base model
                self.client.ask("/wake_up", {})
            load = {"lora_name": _ADAPTER, "lora_path": str(folder), "load_inplace": self.has_adapter}
            self.client.ask("/v1/load_lora_adapter", load, is_json=False)
            self._model, self.has_adapter = {"model": _ADAPTER}, True
            self.flush_cache()

    def flush_cache(self) -> None:
        """An update leaves the prefix cache as it was."""
        reply = self.client.ask("/reset_prefix_cache", {})
        if reply and not reply.get("success"):
            raise UsageError("the server could not reset its prefix cache after the update")
