"""With this folder on PYTHONPATH, each job that matrix starts for a GPU gets a pretend one."""

import os


def _pretend():
    import autograd_thread
    import cuda_labels
    import cuda_runtime
    import mistakes
    import nccl

    from runners import worker

    cuda_runtime.install()
    cuda_labels.install()
    nccl.install()
    if "MATRIX_HIDDEN_PACKAGES" not in os.environ:  # in the ranks, and not in the reference
        autograd_thread.install()
    worker.main = mistakes.planting(worker.main)


if os.environ.get("DS_ACCELERATOR") == "cuda":
    os.register_at_fork(after_in_child=_pretend)
