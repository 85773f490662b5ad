"""vLLM's server. Written against the source of 0.36.0, and never run."""

from pathlib import Path

from runners.backends.server.completions import CompletionsServer
from runners.errors import UsageError


class VllmServer(CompletionsServer):
    def update_weights(self, folder: Path) -> None:
        """Both routes exist only under VLLM_SERVER_DEV_MODE. A reload leaves the prefix cache as it was."""
        reload = {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}}
        with self.watching("while it updated its weights"):
            self.client.ask("/collective_rpc", reload)
            reply = self.client.ask("/reset_prefix_cache", {})
        if reply and not reply.get("success"):
            raise UsageError("the server could not reset its prefix cache after the update")
