"""Faults that need Megatron or DeepSpeed imported."""

from dataclasses import replace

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
