"""SGLang's own /generate, as of 1.0.1."""

import base64
import os
import secrets
from pathlib import Path
from typing import Any

import numpy as np

from runners.backends.protocol import Setup
from runners.backends.server.client import Refused
from runners.backends.server.engine import Answer, Server, on_first_rank
from runners.generation import Request

_ADMIN_VARIABLE = "SGLANG_ADMIN_API_KEY"
_ADAPTER = "adapter"


class SglangServer(Server):
    path = "/generate"
    engine = "sglang"
    cache_off_flag = "--disable-radix-cache"
    admin_key: str

    def __init__(self, setup: Setup) -> None:
        # It takes new weights only with one.
        self.admin_key = os.environ.get(_ADMIN_VARIABLE) or secrets.token_hex(16)
        super().__init__(setup)

    def options(self) -> dict[str, object]:
        options: dict[str, object] = {"random_seed": self.setup.cell.seed}
        if rank := self.adapter_rank:
            options |= {"enable_lora": True, "max_lora_rank": rank, "lora_target_modules": "all"}
        if self.setup.traits.routers:
            options["enable_return_routed_experts"] = True
        if not self.is_on_cpu:
            sleeps = self.setup.cell.backend.sleeps
            return options | {"enable_memory_saver": sleeps, "enable_weights_cpu_backup": sleeps and rank > 0}
        return options | {
            "device": "cpu",
            "attention_backend": "torch_native",
            "lora_backend": "torch_native" if rank else None,
            "disable_overlap_schedule": True,
            "skip_server_warmup": True,
            "max_total_tokens": 2 * self.num_prompts * self.longest_sequence,
        }

    def environment(self) -> dict[str, str]:
        on_cpu = {"SGLANG_USE_CPU_ENGINE": "1", "TORCHDYNAMO_DISABLE": "1"} if self.is_on_cpu else {}
        # Its ranks would meet at torch's TCP store, which listens on every interface whatever its host.
        meeting = f"file://{self.setup.scratch / secrets.token_hex(4)}.store"
        return on_cpu | {_ADMIN_VARIABLE: self.admin_key, "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": meeting}

    def body(self, prompt: list[int], request: Request) -> dict[str, Any]:
        sampling = {
            "max_new_tokens": request.new_tokens,
            "temperature": request.temperature,
            "sampling_seed": request.seed,
            "top_p": request.top_p,
            "top_k": request.top_k or -1,
            "ignore_eos": True,
        }
        body = {"input_ids": prompt, "sampling_params": sampling, "return_logprob": True}
        if self.setup.traits.routers and self.setup.cell.backend.serve:
            body["return_routed_experts"] = True
        return body | ({"lora_path": _ADAPTER} if self.has_adapter else {})

    def read(self, reply: Any) -> Answer:
        about, traits = reply["meta_info"], self.setup.traits
        scored = about.get("output_token_logprobs") or []  # each is [log-probability, id, text]
        experts = None
        if encoded := about.get("routed_experts"):
            experts = np.frombuffer(base64.b64decode(encoded), np.int32)
            experts = experts.reshape(-1, traits.num_layers, traits.experts_per_token)
        return Answer(
            tokens=[entry[1] for entry in scored] or reply.get("output_ids"),
            log_probs=[entry[0] for entry in scored],
            finish_reason=about.get("finish_reason"),
            num_cached=about.get("cached_tokens"),
            experts=experts,
        )

    @on_first_rank
    def update_weights(self, folder: Path) -> None:
        """The request flushes the prefix cache by default, and a failure is an HTTP error."""
        with self.watching("while it updated its weights"):
            self._sleep_and_wake()
            try:
                self._administer("/update_weights_from_disk", {"model_path": str(folder)})
            except Refused as refusal:
                # Its scheduler may hold the last requests for a moment after it has answered them.
                if "the cache was not flushed" not in str(refusal):
                    raise
                self._flush_once_idle()

    @on_first_rank
    def update_adapter(self, folder: Path) -> None:
        """Each load gets an id of its own, under which the prefix cache has nothing yet."""
        with self.watching("while it loaded the adapter"):
            if self.has_adapter:
                self._sleep_and_wake()
                self._administer("/unload_lora_adapter", {"lora_name": _ADAPTER})
            self._administer("/load_lora_adapter", {"lora_name": _ADAPTER, "lora_path": str(folder)})
            self.has_adapter = True

    def _sleep_and_wake(self) -> None:
        if self.goes_to_sleep():
            self._flush_once_idle()  # a sleep does that anyway, and is refused while it is busy
            self._administer("/release_memory_occupation", {})
            self._administer("/resume_memory_occupation", {})

    def _flush_once_idle(self) -> None:
        self._administer(f"/flush_cache?timeout={self.setup.cell.backend.server_timeout:g}", {})

    def _administer(self, path: str, body: dict[str, Any]) -> None:
        self.client.with_key(self.admin_key).ask(path, body, is_json=False)
