"""OpenAI's /v1/completions, with vLLM's additions for token ids."""

from contextlib import suppress
from typing import Any

from runners.backends.server.client import Refused
from runners.backends.server.engine import Answer, Server
from runners.generation import Request


class CompletionsServer(Server):
    path = "/v1/completions"

    def greet(self) -> None:
        """OpenAI's protocol requires a model's name, and vLLM's does not."""
        self._model = {}
        with suppress(Refused, LookupError, TypeError):
            self._model = {"model": self.client.ask("/v1/models")["data"][0]["id"]}

    def body(self, prompt: list[int], request: Request) -> dict[str, Any]:
        return {
            **self._model,
            "prompt": prompt,
            "max_tokens": request.new_tokens,
            "temperature": request.temperature,
            "seed": request.seed,
            "logprobs": 1,
            "top_p": request.top_p,
            "top_k": request.top_k or -1,
            # vLLM takes what is left out from the model's generation_config.json.
            "min_p": 0.0,
            "repetition_penalty": 1.0,
            "ignore_eos": True,
            "return_token_ids": True,
            "return_tokens_as_token_ids": True,
        }

    def read(self, reply: Any) -> Answer:
        choice = reply["choices"][0]
        logprobs = choice.get("logprobs") or {}
        tokens = choice.get("token_ids")
        names = logprobs.get("tokens")
        # Older releases of vLLM give the ids only in this form.
        if tokens is None and names and all(name.startswith("token_id:") for name in names):
            tokens = [int(name.removeprefix("token_id:")) for name in names]
        cached = ((reply.get("usage") or {}).get("prompt_tokens_details") or {}).get("cached_tokens")
        return Answer(tokens, logprobs.get("token_logprobs"), choice.get("finish_reason"), cached)
