"""SGLang's own /generate. Written against the source of 1.0.1, and never run."""

from pathlib import Path
from typing import Any

from runners.backends.server.engine import Answer, Server
from runners.generation import Request


class SglangServer(Server):
    path = "/generate"

    def body(self, prompt: list[int], request: Request) -> dict[str, Any]:
        sampling = {
            "max_new_tokens": request.new_tokens,
            "temperature": request.temperature,
            "sampling_seed": request.seed,
            "top_p": 1.0,
            "top_k": -1,
            "ignore_eos": True,
        }
        return {"input_ids": prompt, "sampling_params": sampling, "return_logprob": True}

    def read(self, reply: Any) -> Answer:
        about = reply["meta_info"]
        scored = about.get("output_token_logprobs") or []  # each is [log-probability, id, text]
        return Answer(
            tokens=[entry[1] for entry in scored] or reply.get("output_ids"),
            log_probs=[entry[0] for entry in scored],
            finish_reason=about.get("finish_reason"),
            num_cached=about.get("cached_tokens"),
        )

    def update_weights(self, folder: Path) -> None:
        """The request flushes the prefix cache by default, and a failure is an HTTP error."""
        with self.watching("while it updated its weights"):
            self.client.ask("/update_weights_from_disk", {"model_path": str(folder)})
