"""Loads a backend file, on top of the one that it extends."""

import functools
import os
import shutil
import zipfile
from pathlib import Path
from typing import Any

from packaging.requirements import InvalidRequirement, Requirement

from matrix.config.backend.commands import (
    SERVER_KEYS,
    check_kind,
    over_inherited_server,
    read_script,
    read_script_words,
)
from matrix.config.backend.kernels import with_kernels
from matrix.config.backend.known_faults import with_checked_faults
from matrix.config.backend.options_file import load_options_file, over_inherited_options
from matrix.config.backend.requirements import over_requirements, read_requirements
from matrix.config.backend.vary import over_inherited_vary, read_vary, refuse_clashes
from matrix.config.catalog import Catalog
from matrix.config.files.paths import CONF, beside
from matrix.config.files.yaml_file import load_fields, load_yaml
from runners.base.dotted import merge_options
from runners.base.schema import as_list, validate
from runners.cell import Backend
from runners.errors import UsageError, prefixed, unknown

DEFAULT_BACKEND = "megatron"
_DERIVED_FIELDS = {"name", "target", "is_shipped", "declared", "plugin_paths", "varied", "unset"}
_KEYS = {
    *Backend.model_fields,
    "extends",
    "_target_",
    "description",
    "python_if_present",
    "folder",
} - _DERIVED_FIELDS
_LISTS = {"must_call", "known_faults", "accept_faults", "packages", "preload", "frozen"}
_LISTS_OF_A_FAULT = {"checks", "without", "devices", "dtypes", "layout", "reload_layout", "traits"}


def load_backend(catalog: Catalog, name: str) -> Backend:
    path = catalog.file("backend", name)
    fields = _resolve(catalog, path, ())
    folders = [Path.cwd(), *catalog.config_dirs]
    if "script" in fields:
        folders.append(fields["script"].folder)
    fields.update(name=name, plugin_paths=tuple(dict.fromkeys(folders)), is_shipped=CONF in path.parents)
    backend = validate(Backend, fields, path)
    refuse_clashes(backend.vary, path)
    check_kind(backend, path)
    backend = with_checked_faults(backend, catalog, path)
    for theirs, hf_name in backend.taps.items():
        if theirs.count("*") != hf_name.count("*"):
            raise UsageError(f"{path}: the tap {theirs} needs as many * on each side.")
    if "PYTHONPATH" in backend.env:
        _check_python_path(backend.env["PYTHONPATH"], path)
    return with_kernels(backend).but(spec=backend.spec or _shipped_specs().get(backend.target))


@functools.cache
def _shipped_specs() -> dict[str, str]:
    """The spec of each shipped `_target_`, so that a file that names one is planned without its engine."""
    files = map(load_yaml, CONF.glob("backend/*.yaml"))
    return {fields["_target_"]: fields["spec"] for fields in files if "_target_" in fields}


def _resolve(catalog: Catalog, path: Path, children: tuple[Path, ...]) -> dict[str, Any]:
    """The fields of a file, over those that it inherits. `children` are the files that extend it."""
    if path in children:
        raise UsageError(f"{path} extends itself, through {children[-1].stem}.")
    data = {key: value for key, value in load_fields(path).items() if value is not None}
    for key in data:
        if key not in _KEYS:
            raise UsageError(f"{path}: {unknown('key', str(key), _KEYS)}")
    names_base = "extends" in data or "_target_" in data
    if "script" in data and not names_base:
        base = load_yaml(CONF / "script.yaml")
    elif data.keys() & SERVER_KEYS and not names_base:
        base = load_yaml(CONF / "server.yaml") | {"serve": None}
    elif "extends" in data or "_target_" not in data:
        base_path = _extended_file(catalog, path, data.pop("extends", None))
        base = _resolve(catalog, base_path, (*children, path))
        if CONF in base_path.parents and CONF not in path.parents:
            # This file describes someone's own training, which such a fault would spoil.
            base["known_faults"] = [fault | {"is_accepted": False} for fault in base.get("known_faults", [])]
    else:
        base = {}
    own = _normalise(data, path)
    return _extend(base, own) | over_inherited_server(base, own, path)


def _extended_file(catalog: Catalog, path: Path, extends: Any) -> Path:
    """The file that `extends` names. By default it is the one that `path` hides, or else Megatron's."""
    own_name = path.stem.lower()
    if extends is None:
        extends = own_name if catalog.files("backend", own_name)[-1] != path else DEFAULT_BACKEND
    with prefixed(f"{path}: extends"):
        files = catalog.files("backend", catalog.require("backend", str(extends)))
    return files[-1] if files[0] == path else files[0]


def _normalise(data: dict[str, Any], path: Path) -> dict[str, Any]:
    """Turns the keys of one file into fields of `Backend`, with its paths resolved and its files read."""
    if "_target_" in data:
        data["target"] = data.pop("_target_")
    for key in _LISTS & data.keys():
        data[key] = as_list(data[key])
    if "folder" in data and "script" not in data:
        raise UsageError(f"{path}: `folder` is where a script starts, so it needs `script` beside it.")
    if isinstance(data.get("fit"), bool):
        data["fit"] = {} if data["fit"] else None
    if "script" in data:
        found = read_script(data["script"], path, data.pop("folder", None))
        data["script"] = found.pop("script")
        # An empty list would drop the inherited one.
        data |= {key: [*names, *data.get(key, [])] for key, names in found.items() if names}
    for package in data.get("packages", []):
        try:
            Requirement(str(package))
        except InvalidRequirement:
            raise UsageError(f"{path}: packages: write {package!r} as NAME or NAME>=RELEASE.") from None
    if "resume_with" in data:
        data["resume_with"] = read_script_words(data["resume_with"], path, "resume_with")
    for fault in data.get("known_faults", []):
        if isinstance(fault, dict):
            fault.update({key: as_list(fault[key]) for key in _LISTS_OF_A_FAULT & fault.keys()})
    if isinstance(data.get("patches"), dict):
        data["patches"] = {when: as_list(names) or [] for when, names in data["patches"].items()}
    if isinstance(data.get("env"), dict):
        data["env"] = {
            name: str(value) if type(value) is int else value for name, value in data["env"].items()
        }
        typed = data["env"].get("PYTHONPATH")
        if isinstance(typed, str):
            entries = (str(beside(path, entry)) if entry else "" for entry in typed.split(os.pathsep))
            data["env"]["PYTHONPATH"] = os.pathsep.join(entries)
    if "vary" in data:
        data["vary"] = read_vary(data["vary"], path)
    if "pip" in data:
        data["pip"] = read_requirements(as_list(data["pip"]), f"{path}: pip", path)
    if "options_file" in data:
        data["options_file"] = load_options_file(path, data["options_file"])
    if "checkpoint" in data:
        data["checkpoint"] = beside(path, str(data["checkpoint"]))
    if "python_if_present" in data:
        # The working folder is not searched: a shipped file must not run a program that happens to lie there.
        optional = path.parent / Path(str(data.pop("python_if_present"))).expanduser()
        if shutil.which(optional):
            data.setdefault("python", optional.parent.resolve() / optional.name)
    if "python" in data:
        typed = str(data["python"])
        data["python"] = beside(path, typed) if os.sep in typed else shutil.which(typed) or typed
        if not shutil.which(data["python"]):
            raise UsageError(f"{path}: python: {typed} is not a program that can be run.")
    return data


def _extend(base: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    """Lays a file's fields over inherited ones. Mappings merge and lists add up, but `[]` drops a list."""
    merged = merge_options(base, own) | over_inherited_options(base, own)
    if own.get("target", base.get("target")) != base.get("target"):
        merged["spec"] = own.get("spec")  # the inherited spec describes another class
    merged["vary"] = over_inherited_vary(base, own)
    merged["pip"] = over_requirements(base.get("pip", ()), own.get("pip", ()))
    for key in _LISTS:
        if own.get(key):
            merged[key] = [*base.get(key, []), *own[key]]
    if isinstance(own.get("patches"), dict):
        for when, names in own["patches"].items():
            merged["patches"][when] = [*base.get("patches", {}).get(when, []), *names]
    return merged


def _check_python_path(typed: str, path: Path) -> None:
    """Refuses a missing folder, which Python would skip, so that the cell tested the installed packages."""
    for entry in list(filter(None, typed.split(os.pathsep))) or [""]:
        if not (os.path.isdir(entry) or zipfile.is_zipfile(entry)):
            raise UsageError(
                f"{path}: env.PYTHONPATH names {entry!r}, which is not a folder. Correct it or remove it."
            )
