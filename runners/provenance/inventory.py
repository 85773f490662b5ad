"""Says whether all that some jobs read is still as it was. The cache and `resume` both ask."""

import functools
import math
import os
import re
import sys
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from runners.base.records import Record, digest, file_digest
from runners.provenance.reads import WORKING_FOLDER, Reads, signature

DEPENDENCIES = "dependencies.json"
_MAX_HASHED_FILES = 20  # a package with more goes by sizes and times
# Native libraries and the interpreter read these, where no watch sees it. They always count.
_NATIVE = re.compile(
    r"(CUDA|CUBLAS|CUBLASLT|CUDNN|CUSOLVER|CUSPARSE|NCCL|NVIDIA|NVTE|NVSHMEM|UB|GLOO|TORCH|PYTORCH|ATEN|C10"
    r"|FBGEMM|TRITON|MKL|MKLDNN|DNNL|ONEDNN|OMP|GOMP|KMP|OPENBLAS|NPY|HIP|HSA|ROCBLAS|MIOPEN|RCCL|LD|DYLD)_.*"
    r"|PYTHON(HOME|HASHSEED|OPTIMIZE|NOUSERSITE|USERBASE|WARNINGS)|GLIBC_TUNABLES"
)
# These count only if the user's own code asks for them. A job that is requeued on another node must keep its
# results.
_INCIDENTAL = re.compile(
    "|".join(
        [
            # the shell, the terminal and the login
            r"_|PATH|PWD|OLDPWD|SHLVL|SHELL|PS\d|USER|LOGNAME|HOST|HOSTNAME|MAIL|DISPLAY|XAUTHORITY|WINDOWID",
            r"COLUMNS|LINES|COLORTERM|(NO|FORCE)_COLOR|STY|KRB5CCNAME|(TERM|TMUX|SSH_|XDG_|DBUS_|VSCODE_).*",
            # the scheduler, the launcher and the CI job
            r"(SLURM|SBATCH_|SRUN_|SUBMITIT_|PMIX?_|OMPI_|PBS_|LSB_|TORCHELASTIC_|HYDRA_|JOBLIB_).*",
            r"(GITHUB_|RUNNER_|ACTIONS_|CI_|PYTEST_).*|ENVIRONMENT|INVOCATION_ID|JOURNAL_STREAM",
            r"MASTER_(ADDR|PORT)|(LOCAL_)?(RANK|WORLD_SIZE)|GPU_DEVICE_ORDINAL|ZE_AFFINITY_MASK",
            # what matrix sets for each job itself
            r".*_(VISIBLE_DEVICES|SOCKET_IFNAME|NUM_THREADS)",
            # scratch space, logs and access to the Hub
            r"TMP|TEMP|TMPDIR|(TRITON|TORCHINDUCTOR)_CACHE_DIR|CUDA_CACHE_PATH|TORCH_EXTENSIONS_DIR",
            r"CUDA_MPS_.*_DIRECTORY|KMP_(INIT_AT_FORK|DUPLICATE_LIB_OK)|NCCL_DEBUG.*",
            r"HF_TOKEN|HUGGING_FACE_HUB_TOKEN",
        ]
    )
)


class Dependencies(Record):
    reads: Reads
    # A digest of the packages, the modules within reach and the variables. `out` gets only a keyed one.
    state: str


class Inventory:
    """The state of the installed packages and search folders. Each is read once, so it serves one run."""

    def __init__(self, on_reads: Callable[[Reads], None] = lambda _: None) -> None:
        # It is given all that the run's results rest on. Keeping that here would take 220 KiB for each cell.
        self.on_reads = on_reads
        self._start = time.time_ns()
        self._unknown = uuid.uuid4().hex  # no later run sees the same
        self._lock = threading.Lock()
        self._stats = functools.cache(_stats_of)
        self._package = functools.cache(self._sign_package)
        self._folder = functools.cache(_survey_folder)

    def record(self, reads: Reads) -> Dependencies:
        reads = reads.without_temporary()
        return Dependencies(reads=reads, state=self.state(reads))

    def is_unchanged(self, earlier: Dependencies) -> bool:
        return (
            not earlier.reads.is_partial
            and all(signature(path) == mark for path, mark in earlier.reads.files.items())
            and earlier.state == self.state(earlier.reads)
        )

    def state(self, reads: Reads) -> str:
        self.on_reads(reads)
        with self._lock:
            packages = {path: self._package(path) for path in reads.packages}
            folders = {path: self._folder(path) for path in reads.search_path}
        within_reach = {path: (sorted(names & reads.imports), pth) for path, (names, pth) in folders.items()}
        return digest(sys.prefix, sys.version, packages, within_reach, values_that_count(reads))

    def has_changed_since(self, reads: Reads, moment: int) -> bool:
        """Whether a process that started then, and read this, would now read something else."""
        if any(signature(path) != mark for path, mark in reads.files.items()):
            return True
        installed = [folder for folder in reads.search_path if folder.endswith("-packages")]
        with self._lock:
            return any(self._last_change(path) > moment for path in reads.packages) or any(
                os.stat(folder).st_mtime_ns > moment for folder in filter(os.path.isdir, installed)
            )

    def _last_change(self, path: str) -> float:
        stats = self._stats(path)
        return math.inf if stats is None else max((found.st_ctime_ns for found in stats.values()), default=0)

    def _sign_package(self, path: str) -> str:
        if (stats := self._stats(path)) is None:
            return self._unknown
        # A warm parent may have imported the package before it was changed.
        if any(self._start < found.st_mtime_ns <= time.time_ns() for found in stats.values()):
            return self._unknown
        if len(stats) <= _MAX_HASHED_FILES:
            return digest(sorted(map(signature, stats)))
        # The time of the last status change is left out: it differs in each node's copy of one image.
        return digest(sorted((found.st_size, found.st_mtime_ns) for found in stats.values()))


def _stats_of(path: str) -> dict[str, os.stat_result] | None:
    try:
        return {file: os.stat(file) for file in files_of(path)}
    except OSError:  # it is being replaced, or only the backend's container has it
        return None


def files_of(path: str) -> Iterator[str]:
    if not os.path.isdir(path):
        if os.path.exists(path) or not os.path.isdir(os.path.dirname(path)):
            yield path
        return
    with os.scandir(path) as entries:
        for entry in entries:
            if entry.is_file():
                yield entry.path
            # torch's headers are most of its files, and no job reads them.
            elif entry.is_dir(follow_symlinks=False) and entry.name not in ("__pycache__", "include"):
                yield from files_of(entry.path)


def _survey_folder(path: str) -> tuple[set[str], list[str]]:
    """The names that a folder offers for import, and digests of its .pth files, which add other folders."""
    with suppress(OSError), os.scandir(path) as listing:
        entries = list(listing)
        modules = {entry.name.partition(".")[0] for entry in entries if entry.name.endswith((".py", ".so"))}
        packages = {entry.name for entry in entries if os.path.exists(os.path.join(entry, "__init__.py"))}
        # Outside site-packages, a .pth file is a checkpoint of torch's.
        pth = [entry.path for entry in entries if entry.name.endswith(".pth") and path.endswith("-packages")]
        return modules | packages, sorted(map(signature, pth))
    return set(), []


def installation_digest() -> str:
    """A digest of this interpreter's search path, and of the release of every package on it."""
    patterns = "*.dist-info/METADATA", "*.egg-info/PKG-INFO"
    found = [file for folder in sys.path for pattern in patterns for file in Path(folder).glob(pattern)]
    return digest(ascii(sys.path), sorted(map(file_digest, found)))


def values_that_count(reads: Reads) -> dict[str, str]:
    """The values that a job inherits, given the names that it read. They may be secret: store no copy."""
    prefixes = tuple(name[:-1] for name in reads.variables if name.endswith("*"))

    def counts(name: str) -> bool:
        is_read = name in reads.variables or name.startswith(prefixes) or bool(_NATIVE.fullmatch(name))
        return name in reads.users_variables or (is_read and not _INCIDENTAL.fullmatch(name))

    values = {name: ascii(value) for name, value in os.environ.items() if counts(name)}
    if folders := os.environ.get("PYTHONPATH"):
        values["PYTHONPATH"] = ascii([os.path.abspath(folder) for folder in folders.split(os.pathsep)])
    if WORKING_FOLDER in reads.variables:
        values[WORKING_FOLDER] = ascii(os.getcwd())
    return values
