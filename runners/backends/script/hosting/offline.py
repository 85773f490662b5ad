"""Keeps a test run out of the team's experiment trackers and Hub repositories."""

import os
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import huggingface_hub
from huggingface_hub.utils import _http
from transformers import Trainer, TrainingArguments
from transformers.utils import PushToHubMixin

from runners.backends.script.wrapping import around

_WRITES = ("create_repo", "create_commit", "create_branch", "upload_file", "upload_folder")


def keep_to_this_machine() -> None:
    """conf/script.yaml has the variables that silence the trackers which a script calls itself."""

    @around("__post_init__", TrainingArguments)
    def report_to_nobody(original: Callable[..., None], arguments: TrainingArguments) -> None:
        arguments.push_to_hub, arguments.report_to = False, "none"
        original(arguments)

    for owner, name in (Trainer, "push_to_hub"), (PushToHubMixin, "push_to_hub"):
        around(name, owner)(_skip)
    for name in _WRITES:
        around(name, huggingface_hub, huggingface_hub.HfApi)(_skip)

    # It would store the token in place of the user's own.
    @around("login", huggingface_hub)
    def keep_the_token_in_memory(
        _original: Callable[..., None], token: str | None = None, *_arguments: Any, **_options: Any
    ) -> None:
        if token:
            os.environ["HF_TOKEN"] = token

    # A module may have imported one of those functions already. huggingface_hub has no public getter for its
    # way of making a client, to which a last guard is added.
    huggingface_hub.set_client_factory(lambda: _read_only(_http.default_client_factory()))


def _skip(original: Callable[..., Any], *_arguments: Any, **options: Any) -> Any:
    print(f"matrix: {original.__name__} was skipped, since Hub uploads are off", flush=True)
    (done := Future[Any]()).set_result(huggingface_hub.RepoUrl("matrix/uploads-are-off"))
    return done if options.get("run_as_future") else done.result()


def _read_only(client: Any) -> Any:
    def refuse_writes(request: Any) -> None:
        if request.method not in ("GET", "HEAD") and "/paths-info/" not in request.url.path:
            raise PermissionError(f"Hub uploads are off in a test, so {request.url.path} was not sent")

    client.event_hooks["request"].append(refuse_writes)
    return client
