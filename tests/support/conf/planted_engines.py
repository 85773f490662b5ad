"""Faults that need Megatron or DeepSpeed imported."""

from dataclasses import replace

import deepspeed

from runners.backends.deepspeed.engine import DeepSpeedEngine
from runners.backends.megatron.engine import MegatronEngine


class ForgetsMomentum(MegatronEngine):
    def load(self, folder):
        super().load(folder)
        for state in self.training.optimizer.optimizer.state.values():
            state["exp_avg"].zero_()


class ClipsHigh(DeepSpeedEngine):
    def __init__(self, setup):
        super().__init__(replace(setup, clip=1.1 * setup.clip))


class IgnoresDp(MegatronEngine):
    def microbatches(self, batch, multiple_of=1):
        return batch.microbatches()


class NormDoubledByLoad(MegatronEngine):
    def load(self, folder):
        super().load(folder)
        norm = self.training.optimizer.get_grad_norm
        self.training.optimizer.get_grad_norm = lambda: 2 * norm()


class AlwaysOverflows(MegatronEngine):
    def train_step(self, batch, sink):
        self.training.optimizer.step = lambda: (False, None, None)
        super().train_step(batch, sink)


class RunsStageOne(DeepSpeedEngine):
    def __init__(self, setup):
        initialize = deepspeed.initialize

        def in_stage_one(config, **arguments):
            config["zero_optimization"]["stage"] = 1
            return initialize(config=config, **arguments)

        deepspeed.initialize = in_stage_one
        super().__init__(setup)
