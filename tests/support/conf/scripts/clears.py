"""An objective in a module that clears its output folder as it is imported."""

import os
import shutil

shutil.rmtree(os.environ["REAL"])


def loss(microbatches):
    return -sum(document.log_probs.sum() for documents in microbatches for document in documents)
