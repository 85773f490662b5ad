"""A fault inside Megatron-LM's trainer."""

from runners.base.imports import after_import


def keep_old_gradients():
    """Each step's gradients are added to those of the step before."""

    @after_import("megatron.training.training")
    def plant(training):
        train_step = training.train_step

        def without_zeroing(forward_step, data, chunks, *rest, **more):
            for chunk in chunks:
                chunk.zero_grad_buffer = lambda: None
            return train_step(forward_step, data, chunks, *rest, **more)

        training.train_step = without_zeroing
