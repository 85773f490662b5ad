"""Reads `pip`. Its folder is cached, so each requirement must name something that cannot change unseen."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from urllib.request import url2pathname

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name, parse_sdist_filename, parse_wheel_filename

from matrix.config.files.paths import beside
from runners.base.records import file_digest
from runners.errors import UsageError, prefixed


def read_requirements(typed: Iterable[Any], origin: str, file: Path = Path("file")) -> tuple[str, ...]:
    with prefixed(origin):
        return over_requirements((), [_read(str(text).strip(), file) for text in typed])


def over_requirements(under: Iterable[str], over: Iterable[str]) -> tuple[str, ...]:
    """Joins two lists of requirements. A package's later requirement replaces its earlier one."""
    return tuple({canonicalize_name(Requirement(text).name): text for text in (*under, *over)}.values())


def _read(typed: str, file: Path) -> str:
    if re.search(r"https?://[^/]*@", typed):
        raise UsageError("reports show it, so it takes no password. Put that in pip's own config.")
    if typed.endswith((".whl", ".tar.gz")) and "://" not in typed:
        return _archive(beside(file, typed))
    try:
        requirement = Requirement(typed)
    except InvalidRequirement:
        raise UsageError(
            f"{typed!r} is not a requirement. Write it as deepspeed==0.19.2, or name a wheel. "
            "A checkout goes in env.PYTHONPATH."
        ) from None
    if requirement.marker:
        raise UsageError(
            f"pip would skip {requirement.name} in silence where its marker is false. Remove it."
        )
    url = urlsplit(requirement.url or "")
    if url.scheme == "file":
        return _archive(Path(url2pathname(url.path)))
    if "+" in url.scheme and not re.search(r"@[0-9a-f]{7,}$", url.path):
        raise UsageError(
            f"a branch or a tag can move. End the URL of {requirement.name} with @ and a commit."
        )
    return str(requirement)


def _archive(path: Path) -> str:
    """The requirement for a wheel or an sdist, with a digest, so that a rebuilt file gets a new folder."""
    if not path.is_file():
        raise UsageError(f"{path} is not a file. Name a wheel; a checkout goes in env.PYTHONPATH.")
    try:
        name = (parse_wheel_filename if path.suffix == ".whl" else parse_sdist_filename)(path.name)[0]
    except ValueError:
        raise UsageError(f"{path.name} is not named as pip names a package. Give it its name back.") from None
    return f"{name} @ {path.as_uri()}#content={file_digest(path)}"
