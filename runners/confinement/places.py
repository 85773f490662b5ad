"""Where a script may write."""

import getpass
import importlib.util
import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

WRITABLE = "MATRIX_WRITABLE"  # more folders, separated as in PATH
# Their files may be written to, but none is made or removed.
DEVICES = (Path("/dev"), Path("/proc"))
SHARED_MEMORY = Path("/dev/shm")
_TEMPORARY = ("/tmp", "/var/tmp")

# The package, the variables that move its cache, and where that is otherwise. The caches are listed one by
# one, since people also keep checkpoints under ~/.cache and HF_HOME.
_CACHES = (
    ("huggingface_hub", "HF_HUB_CACHE HUGGINGFACE_HUB_CACHE", "{hf}/hub"),
    ("huggingface_hub", "HF_ASSETS_CACHE HUGGINGFACE_ASSETS_CACHE", "{hf}/assets"),
    ("hf_xet", "HF_XET_CACHE", "{hf}/xet"),
    ("transformers", "HF_MODULES_CACHE", "{hf}/modules"),
    ("datasets", "HF_DATASETS_CACHE", "{hf}/datasets"),
    ("evaluate", "HF_EVALUATE_CACHE", "{hf}/evaluate"),
    ("evaluate", "HF_METRICS_CACHE", "{hf}/metrics"),
    ("modelscope", "MODELSCOPE_CACHE", "~/.cache/modelscope"),
    ("torch", "", "{torch}/hub"),
    ("torch", "PYTORCH_KERNEL_CACHE_PATH", "{cache}/torch/kernels"),
    ("torch", "TORCH_EXTENSIONS_DIR", "{cache}/torch_extensions"),
    ("torch", "TORCHINDUCTOR_CACHE_DIR", ""),
    ("triton", "TRITON_CACHE_DIR", "{triton}/.triton"),
    ("deepspeed", "TRITON_CACHE_DIR", "{triton}/.triton"),
    ("nvidia", "CUDA_CACHE_PATH", "~/.nv"),
    ("cupy", "CUPY_CACHE_DIR", "~/.cupy"),
    ("numba", "NUMBA_CACHE_DIR", ""),
    ("tilelang", "TILELANG_CACHE_DIR", "~/.tilelang"),
    ("deep_gemm", "DG_JIT_CACHE_DIR", "~/.deep_gemm"),
    ("flashinfer", "", "~/.cache/flashinfer"),
    ("vllm", "VLLM_CACHE_ROOT", "{cache}/vllm"),
    ("tiktoken", "TIKTOKEN_CACHE_DIR", ""),
    ("matplotlib", "MPLCONFIGDIR", "{cache}/matplotlib"),
)


@dataclass(frozen=True)
class Places:
    """Whether each path, with all beneath it, may be changed. The deepest rule counts. No path has a link."""

    rules: dict[Path, bool]

    def allows(self, path: Path) -> bool:
        return next((self.rules[place] for place in (path, *path.parents) if place in self.rules), False)

    @property
    def writable(self) -> list[Path]:
        return [path for path, is_writable in self.rules.items() if is_writable]

    def protecting(self, paths: Iterable[Path]) -> "Places":
        return Places({path: False for path in paths if self.allows(path)} | self.rules)

    def opening(self, paths: Iterable[Path]) -> "Places":
        return Places(self.rules | dict.fromkeys(paths, True))


def real(path: str | Path) -> Path:
    return Path(os.path.realpath(os.path.expanduser(path)))


def entries(folder: Path) -> list[Path]:
    # By descriptor, or the listing would count as something that the cell's result depends on.
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        return [folder / name for name in os.listdir(descriptor)]
    finally:
        os.close(descriptor)


def usual_places(own: Iterable[Path], precious: Iterable[Path]) -> Places:
    """A script's own folders, devices and caches. `precious` paths and folders in /dev/shm stay closed."""
    # GPU drivers, MPS and MPI talk through files in these.
    drivers = ("/dev/mqueue", "/dev/hugepages", os.environ.get("CUDA_MPS_PIPE_DIRECTORY", "/tmp/nvidia-mps"))
    logs = filter(os.path.isfile, map(real, ("/dev/stdout", "/dev/stderr")))
    existing = list(filter(os.path.exists, [*DEVICES, real(SHARED_MEMORY), *map(real, drivers), *logs]))
    shared = entries(SHARED_MEMORY) if os.access(SHARED_MEMORY, os.R_OK) else []
    precious = [*precious, *filter(os.path.isdir, shared)]
    folders = [*caches(), *opened()]
    for folder in folders:
        with suppress(OSError):  # the script could not make it later
            folder.mkdir(parents=True, exist_ok=True)
    places = Places({}).opening([*existing, *map(real, own), *filter(os.path.exists, folders)])
    return places.protecting(map(real, precious))


def opened() -> list[Path]:
    """The folders that the user lets a script change."""
    return [real(folder) for folder in os.environ.get(WRITABLE, "").split(os.pathsep) if folder]


def shared_folders() -> list[Path]:
    """The folders in which any program may expect to make an entry of its own, outermost first."""
    folders = {real(folder) for folder in (*_TEMPORARY, "~/.cache", _cache_home(), _hf_home())}
    return sorted(filter(os.path.isdir, folders))


def keep_compiled_kernels() -> None:
    """Pins Inductor's cache, which would otherwise follow TMPDIR into the script's own and be lost."""
    with suppress(KeyError, OSError):  # a container's user may have no name
        folder = os.path.join(tempfile.gettempdir(), f"torchinductor_{getpass.getuser()}")
        os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", folder)


def caches() -> Iterator[Path]:
    roots = {
        "cache": _cache_home(),
        "hf": _hf_home(),
        "torch": os.environ.get("TORCH_HOME") or os.path.join(_cache_home(), "torch"),
        "triton": os.environ.get("TRITON_HOME") or "~",
    }
    too_wide = {*map(real, _TEMPORARY), real("~"), *real("~").parents}
    for package, variables, default in _CACHES:
        named = next(filter(None, map(os.environ.get, variables.split())), None)
        folder = os.path.expandvars(named or default.format(**roots))
        if folder and real(folder) not in too_wide and importlib.util.find_spec(package):
            yield real(folder)


def _cache_home() -> str:
    return os.environ.get("XDG_CACHE_HOME") or "~/.cache"


def _hf_home() -> str:
    return os.environ.get("HF_HOME") or os.path.join(_cache_home(), "huggingface")
