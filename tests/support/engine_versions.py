"""Whether the engines are the pinned ones, for tests of what `make test-latest` finds changed."""

from importlib import metadata

from packaging.version import Version

HAS_OLD_MEGATRON = metadata.version("megatron-core").startswith("0.16")
HAS_OLD_DEEPSPEED = Version(metadata.version("deepspeed")) <= Version("0.20.3")
