"""Which of the environment's variables can change what a job computes."""

import os
import re

from runners.provenance.reads import WORKING_FOLDER, Reads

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
