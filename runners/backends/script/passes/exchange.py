"""Hands a microbatch's tokens to ranks that never see them, such as a pipeline's later stages.

It goes through files, since a collective of ours could pair up with one of the script's.
"""

import time
from collections import Counter
from pathlib import Path

from safetensors.torch import load_file, save_file
from torch import Tensor


class Exchange:
    """The n-th `fetch` of a topic gets what the n-th `post` of that topic gave."""

    def __init__(self, job_folder: Path) -> None:
        self._folder = job_folder / "exchange"
        self._num_posts, self._num_fetches = Counter[str](), Counter[tuple[str, object]]()

    def post(self, topic: str, tensors: dict[str, Tensor]) -> None:
        self._folder.mkdir(exist_ok=True)
        file = self._folder / f"{topic}-{self._num_posts[topic]}"
        self._num_posts[topic] += 1
        draft = file.with_name(f".{file.name}")
        save_file({name: tensor.cpu().contiguous().clone() for name, tensor in tensors.items()}, draft)
        draft.rename(file)

    def fetch(self, topic: str, reader: object = None) -> dict[str, Tensor]:
        """Waits for it. Each `reader` on this rank, such as a stage, has a count of its own."""
        file = self._folder / f"{topic}-{self._num_fetches[topic, reader]}"
        self._num_fetches[topic, reader] += 1
        while not file.exists():
            time.sleep(0.002)
        return load_file(file)
