"""The variables that give a run pretend GPUs."""

import os

from tests.conftest import SUPPORT

PRETEND = SUPPORT / "pretend_gpu"
LISTS_A_GPU = {"PATH": f"{PRETEND}{os.pathsep}{os.environ['PATH']}", "CUDA_VISIBLE_DEVICES": "0"}
ONE_GPU = {**LISTS_A_GPU, "PYTHONPATH": os.pathsep.join([str(PRETEND), str(PRETEND / "packages")])}
FOUR_GPUS = {**ONE_GPU, "CUDA_VISIBLE_DEVICES": "0,1,2,3"}
