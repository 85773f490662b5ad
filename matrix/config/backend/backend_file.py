"""Loads a backend file, on top of the one that it extends."""

import functools
import os
import shutil
import zipfile
from pathlib import Path
from typing import Any

from matrix.config.backend.known_faults import with_checked_faults
from matrix.config.backend.options_file import load_options_file, over_inherited_options
from matrix.config.backend.requirements import over_requirements, read_requirements
from matrix.config.backend.script_line import read_script
from matrix.config.backend.server_keys import SERVER_KEYS, check_server, over_inherited_server, plain_server
from matrix.config.backend.vary import over_inherited_vary, read_vary, refuse_clashes
from matrix.config.catalog import Catalog, beside
from matrix.config.files.paths import CONF
from matrix.config.files.yaml_file import load_yaml
from runners.base.dotted import merge_options
from runners.base.schema import as_list, validate
from runners.cell import Backend
from runners.errors import UsageError, unknown

DEFAULT_BACKEND = "megatron"
_KEYS = {*Backend.model_fields, "extends", "_target_", "description", "python_if_present"} - {
    "name",
    "target",
    "is_shipped",
    "declared",
    "plugin_paths",
    "varied",
    "unset",
}
_LISTS = {"must_call", "known_faults", "accept_faults", "packages", "preload", "frozen"}
# A script does these things itself.
_NOT_FOR_SCRIPTS = (
    "options",
    "vary",
    "options_file",
    "build",
    "export",
    "checkpoint",
    "lora",
    "taps",
    "sampler",
)
_LISTS_OF_A_FAULT = {"checks", "without", "devices", "dtypes", "layout", "reload_layout", "traits"}


def load_backend(catalog: Catalog, name: str) -> Backend:
    path = catalog.file("backend", name)
    fields = _resolve(catalog, path, ())
    script = fields.get("script")
    folders = tuple(dict.fromkeys([Path.cwd(), *catalog.config_dirs, *([script.folder] if script else [])]))
    backend = validate(Backend, {**fields, "name": name, "plugin_paths": folders}, path)
    backend = backend.but(is_shipped=CONF in path.parents)
    refuse_clashes(backend.vary, path)
    _check_script(backend, path)
    check_server(backend, path)
    backend = with_checked_faults(backend, catalog, path)
    for theirs, hf_name in backend.taps.items():
        if theirs.count("*") != hf_name.count("*"):
            raise UsageError(f"{path}: the tap {theirs} needs as many * on each side.")
    if "PYTHONPATH" in backend.env:
        _check_python_path(backend.env["PYTHONPATH"], path)
    return backend.but(spec=backend.spec or _shipped_specs().get(backend.target))


@functools.cache
def _shipped_specs() -> dict[str, str]:
    """By `_target_`, so that a file that names a shipped class is planned without importing its engine."""
    files = map(load_yaml, CONF.glob("backend/*.yaml"))
    return {fields["_target_"]: fields["spec"] for fields in files if "_target_" in fields}


def _resolve(catalog: Catalog, path: Path, children: tuple[Path, ...]) -> dict[str, Any]:
    if path in children:
        raise UsageError(f"{path} extends itself, through {children[-1].stem}.")
    data = {key: value for key, value in load_yaml(path).items() if value is not None}
    for key in data.keys() - _KEYS:
        raise UsageError(f"{path}: {unknown('key', str(key), _KEYS)}")
    data.pop("description", None)
    base: dict[str, Any] = {}
    if "script" in data and not data.keys() & {"extends", "_target_"}:
        base = load_yaml(CONF / "script.yaml")
    elif data.keys() & SERVER_KEYS and not data.keys() & {"extends", "_target_"}:
        base = plain_server()
    elif "extends" in data or "_target_" not in data:
        own_name = path.stem.lower()
        hides_another = catalog.files("backend", own_name)[-1] != path
        parent = str(data.pop("extends", own_name if hides_another else DEFAULT_BACKEND))
        try:
            files = catalog.files("backend", catalog.require("backend", parent))
        except UsageError as error:
            raise UsageError(f"{path}: extends: {error}") from None
        # A file may extend the shipped backend of its own name.
        base_path = files[-1] if files[0] == path else files[0]
        base = _resolve(catalog, base_path, (*children, path))
        if CONF in base_path.parents and CONF not in path.parents:
            # This file describes someone's own training, which such a fault would spoil.
            base["known_faults"] = [fault | {"is_accepted": False} for fault in base.get("known_faults", [])]
    own = _normalise(data, path)
    return _extend(base, own) | over_inherited_server(base, own, path)


def _normalise(data: dict[str, Any], path: Path) -> dict[str, Any]:
    if "_target_" in data:
        data["target"] = data.pop("_target_")
    for key in _LISTS & data.keys():
        data[key] = as_list(data[key])
    if "script" in data:
        found = read_script(data["script"], path)
        data |= found | {key: [*found[key], *data.get(key, [])] for key in _LISTS & found.keys()}
    for fault in (fault for fault in data.get("known_faults", []) if isinstance(fault, dict)):
        fault.update({key: as_list(fault[key]) for key in _LISTS_OF_A_FAULT & fault.keys()})
    if isinstance(data.get("patches"), dict):
        data["patches"] = {when: as_list(names) or [] for when, names in data["patches"].items()}
    if isinstance(data.get("env"), dict):
        data["env"] = {
            name: str(value) if type(value) is int else value for name, value in data["env"].items()
        }
        if isinstance(typed := data["env"].get("PYTHONPATH"), str):
            entries = (entry and str(beside(path, entry)) for entry in typed.split(os.pathsep))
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
    """Mappings merge and lists add up; but `known_faults: []` drops the inherited ones."""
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


def _check_script(backend: Backend, path: Path) -> None:
    if backend.objective and not backend.script:
        raise UsageError(f"{path}: `objective` describes the loss of a script, so it needs `script`.")
    if not backend.script:
        return
    if backend.target != load_yaml(CONF / "script.yaml")["target"]:
        raise UsageError(f"{path}: `script` stands in place of `extends` and `_target_`. Keep one.")
    given = [key for key in _NOT_FOR_SCRIPTS if getattr(backend, key)]
    for key in given + ["patches.after_build"] * bool(backend.patches.after_build):
        raise UsageError(f"{path}: `{key}` has no effect beside `script`. Do that in the script.")


def _check_python_path(typed: str, path: Path) -> None:
    """Python skips an entry that is not there, and the cell would then test the installed packages."""
    for entry in list(filter(None, typed.split(os.pathsep))) or [""]:
        if not (os.path.isdir(entry) or zipfile.is_zipfile(entry)):
            raise UsageError(
                f"{path}: env.PYTHONPATH names {entry!r}, which is not a folder. Correct it or remove it."
            )
