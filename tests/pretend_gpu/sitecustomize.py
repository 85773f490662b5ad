"""With this folder on PYTHONPATH, each job that matrix starts for a GPU gets a pretend one."""

import os


def _pretend():
    import cuda_labels
    import cuda_runtime
    import mistakes

    from runners import worker

    cuda_runtime.install()
    cuda_labels.install()
    worker.main = mistakes.planting(worker.main)


if os.environ.get("DS_ACCELERATOR") == "cuda":
    os.register_at_fork(after_in_child=_pretend)
