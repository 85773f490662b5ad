"""Notes the files, modules and variables that this process reads. A forked job inherits its parent's notes.

Python's audit events name every file that Python code opens. They do not name those that native code opens,
so safetensors is watched apart, and the files that are mapped into memory are added at the end. Nor do they
name a file that is only tested for, so those tests are wrapped.
"""

import functools
import os
import re
import sys
import sysconfig
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from importlib.util import source_from_cache
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any, TypeVar

from runners.provenance.reads import EVERY_VARIABLE, WORKING_FOLDER, Reads, signature

_Function = TypeVar("_Function", bound=Callable[..., None])
_INSTALLED = re.compile(r".*/(?:site|dist)-packages/[^/]+")
# The machine's own state differs from node to node, and a compiler's cache follows from code that is noted.
_IGNORED = re.compile(
    r"/(proc|sys|dev(?!/shm/))/|/etc/(host|resolv|machine-id|ld\.so)"
    r"|.*/(torchinductor_[^/]*|\.triton|torch_extensions|[^/]*\.(dist|egg)-info)(/|$)"
)
# The interpreter's version and a digest of our own code stand for these.
_COVERED = (
    sysconfig.get_path("stdlib") + os.sep,
    os.path.join(sys.base_prefix, "lib", "libpython"),
    os.path.realpath(sys.executable),
    str(Path(__file__).parents[1]) + os.sep,
)
_SYSTEM_LIBRARIES = ("/usr/", "/lib/", "/lib64/")
_EVENTS = frozenset({"open", "import", "os.listdir", "os.scandir", "sqlite3.connect", "subprocess.Popen"})
_WRITES = os.O_WRONLY | os.O_TRUNC | os.O_CREAT
# These list folders only to find modules.
_IMPORT_SYSTEM = frozenset({"importlib", "_frozen_importlib_external", "importlib_metadata", "pkgutil"})
# These are libraries even when they run from a checkout.
_LIBRARIES = sys.stdlib_module_names | {"runners", "torch", "triton", "transformers", "deepspeed", "megatron"}
_GO_BETWEENS = ("os", "collections.abc", "copy")

_files: dict[str, str] = {}
_packages: set[str] = set()
_imports: set[str] = set()
_variables: set[str] = set()
_users_variables: set[str] = set()
_listed: dict[str, str] = {}
_ignored: list[str] = []
_signing = threading.local()


def start() -> None:
    if isinstance(os.environ, _Environment):
        return
    os.environ.__class__ = _Environment
    sys.meta_path.insert(0, _ImportWatcher)
    for name, module in list(sys.modules.items()):
        if isinstance(module, ModuleType) and isinstance(file := vars(module).get("__file__"), str):
            _imports.add(name.partition(".")[0])
            _note(file)
    _imports.add("sitecustomize")
    sys.addaudithook(_on_event)
    _watch_safetensors()
    for owner, name in (os.path, "exists"), (os.path, "isfile"), (Path, "exists"), (Path, "is_file"):
        setattr(owner, name, _noting_path(getattr(owner, name)))


def ignore(*folders: Path) -> None:
    """A job's own, whose files would only be hashed to be left out."""
    _ignored.extend(os.path.join(os.path.abspath(folder), "") for folder in folders)


def forget_files() -> None:
    """Each is noted anew when it is next read."""
    _files.clear()


def seen() -> Reads:
    with suppress(OSError):
        maps = Path("/proc/self/maps").read_text(errors="replace")
        # Mappings that are shared and writable are the process's own scratch space.
        for file in set(re.findall(r" (?:r..p|r-.s) \S+ \S+ \d+ +(/.*)", maps)):
            if not file.startswith(_SYSTEM_LIBRARIES) and os.path.isfile(file):
                _note(file)
    return Reads(
        files=dict(_files),
        packages=frozenset(_packages),
        imports=frozenset(_imports) - sys.stdlib_module_names,
        search_path=frozenset(os.path.abspath(folder) for folder in sys.path),
        variables=frozenset(filter(_is_text, list(_variables))),
        users_variables=frozenset(filter(_is_text, list(_users_variables))),
    )


def _note(given: Any) -> None:
    if not isinstance(given, str | bytes | os.PathLike) or getattr(_signing, "is_on", False):
        return
    name = _source_of(os.fsdecode(given))
    if installed := _INSTALLED.match(name):
        if installed[0] not in _packages and not _IGNORED.match(name):
            _packages.add(os.path.abspath(installed[0]))
        return
    path = os.path.abspath(name)
    if path in _files or path.startswith(_COVERED) or _IGNORED.match(path):
        return
    if not os.path.isabs(name):
        _variables.add(WORKING_FOLDER)
    if (original := os.path.realpath(path)) != path:
        _note(original)  # a script's own folder does not count, but the user's file behind a link in it does
    if path.startswith(tuple(_ignored)):
        return
    _signing.is_on = True
    try:
        # JSON cannot hold a name that is not text. Its escaped form names no file, so it never matches.
        _files[path if _is_text(path) else ascii(path)] = signature(path)
    finally:
        _signing.is_on = False


def _is_text(name: object) -> bool:
    return isinstance(name, str) and not re.search("[\ud800-\udfff]", name)


def _source_of(path: str) -> str:
    """The source file of a .pyc. Python opens only the bytecode of a module that seems unchanged."""
    with suppress(ValueError):
        return source_from_cache(path) if path.endswith(".pyc") else path
    return path


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event not in _EVENTS:
        return
    # An exception here would reach the code that is watched, in place of the one that its own call raises.
    with suppress(OSError, ValueError, TypeError):
        if event == "open":
            if not arguments[2] & _WRITES and not os.path.isdir(arguments[0]):
                _note(arguments[0])
        elif event == "import":
            _note(arguments[1])  # a file is given only for an extension module
        elif event == "subprocess.Popen":
            # What another program reads cannot be seen, so the files on its command line stand for it.
            for word in re.split(r"[\s=]", " ".join(map(os.fsdecode, arguments[1]))):
                if not word.startswith((*_SYSTEM_LIBRARIES, "/bin/", sys.prefix)) and os.path.isfile(word):
                    _note(word)
        elif _package_of(sys._getframe(1)) not in _IMPORT_SYSTEM:
            _note(arguments[0] or os.curdir)


def _caller(frame: FrameType) -> FrameType:
    """The frame that asked, past those that only implement a mapping."""
    while frame.f_back and frame.f_globals.get("__name__") in _GO_BETWEENS:
        frame = frame.f_back
    return frame


def _package_of(frame: FrameType) -> str:
    return str(_caller(frame).f_globals.get("__name__")).partition(".")[0]


def _is_users(frame: FrameType) -> bool:
    file = _caller(frame).f_code.co_filename
    return _package_of(frame) not in _LIBRARIES and os.path.isabs(file) and not _INSTALLED.match(file)


def _noting_path(test: Callable[..., bool]) -> Callable[..., bool]:
    @functools.wraps(test)
    def noting(path: Any, *arguments: Any, **options: Any) -> bool:
        with suppress(OSError, ValueError, TypeError):
            if _is_users(sys._getframe(1)) and not os.path.isdir(path):
                _note(path)
        return test(path, *arguments, **options)

    return noting


class _ImportWatcher:
    """A finder that only notes each import, also one that fails, which a new file would change."""

    @staticmethod
    def find_spec(name: str, path: Iterable[str] | None = None, _target: object = None) -> None:
        _imports.add(name.partition(".")[0])
        with suppress(OSError, ValueError, TypeError):
            for folder in path or ():
                stem = os.path.join(folder, name.rpartition(".")[2])
                _note(f"{stem}.py")
                _note(os.path.join(stem, "__init__.py"))


def _untraced(note: _Function) -> _Function:
    """Has `torch.compile` call the function and not trace it, which would break the user's graph.

    This is what `torch.compiler.assume_constant_result` does, but a parent may not have imported torch.
    """
    note._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return note


@_untraced
def _note_variable(name: str) -> None:
    # A copy looks up the very strings that `__iter__` gave it. Python shares all strings of one letter.
    if _listed.get(name) is not name or len(name) == 1:
        (_users_variables if _is_users(sys._getframe(2)) else _variables).add(name)


@_untraced
def _note_listing() -> None:
    # A library goes through the environment to hand it on, or to find the names with its own prefix.
    caller = sys._getframe(2)
    _variables.add(EVERY_VARIABLE if _is_users(caller) else f"{_package_of(caller).upper()}_*")


class _Environment(type(os.environ)):  # type: ignore[misc]
    def __getitem__(self, name: str) -> Any:
        _note_variable(name)
        return super().__getitem__(name)

    def __iter__(self) -> Iterator[str]:
        _note_listing()
        names = list(super().__iter__())
        _listed.update({name: name for name in names})
        return iter(names)


def _watch_safetensors() -> None:
    try:
        import safetensors
    except ImportError:
        return
    real = safetensors.safe_open

    # A class, because annotations use it as one. The real one cannot be subclassed.
    class SafeOpen:
        def __new__(cls, filename: Any, *arguments: Any, **options: Any) -> Any:
            _note(filename)
            return real(filename, *arguments, **options)

    safetensors.safe_open = SafeOpen  # type: ignore[misc]
