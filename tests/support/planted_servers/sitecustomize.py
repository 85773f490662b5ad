"""Plants, in each process of a real server, the fault that its --served-model-name names."""

import os
import sys
import time
from pathlib import Path


def keep_cache():
    @after_import("vllm.v1.core.sched.scheduler")
    def in_vllm(module):
        module.Scheduler.reset_prefix_cache = lambda *_, **__: True

    @after_import("sglang.srt.managers.scheduler")
    def in_sglang(module):
        module.Scheduler.flush_cache = lambda *_, **__: True


def skip_tensor_at_third_update():
    @after_import("sglang.srt.models.qwen3")
    def in_sglang(module):
        load, loads = module.Qwen3ForCausalLM.load_weights, []

        def load_weights(model, weights):
            loads.append(model)  # the first is at its start
            left_out = "model.layers.2.mlp.down_proj.weight" if len(loads) == 4 else None
            return load(model, (pair for pair in weights if pair[0] != left_out))

        module.Qwen3ForCausalLM.load_weights = load_weights


def ignore_adapter():
    @after_import("vllm.lora.punica_wrapper.punica_cpu")
    def in_vllm(module):
        module.PunicaWrapperCPU.add_lora_linear = lambda *_, **__: None


def change_rope_base_of_third_layer():
    @after_import("vllm.model_executor.models.qwen3")
    def in_vllm(module):
        build = module.Qwen3Attention.__init__

        def with_other_base(attention, *arguments, prefix, rope_parameters, **options):
            if ".layers.2." in prefix:
                rope_parameters = rope_parameters | {"rope_theta": rope_parameters["rope_theta"] / 2}
            build(attention, *arguments, prefix=prefix, rope_parameters=rope_parameters, **options)

        module.Qwen3Attention.__init__ = with_other_base


def _in_each_mlp(act):
    for name in ("vllm.model_executor.models.qwen3", "sglang.srt.models.qwen3"):
        after_import(name)(lambda module: setattr(module.Qwen3MLP, "forward", lambda *_, **__: act()))


def crash():
    def fail():
        raise ZeroDivisionError("planted in the MLP")

    _in_each_mlp(fail)


def hang():
    def wait():
        Path(os.environ["PLANTED_PIDS"], "hangs").touch()
        time.sleep(3600)

    _in_each_mlp(wait)


if "--served-model-name" in sys.orig_argv:
    os.environ["PLANTED"] = sys.orig_argv[sys.orig_argv.index("--served-model-name") + 1]
if "PLANTED" in os.environ:
    from runners.base.imports import after_import

    if "PLANTED_PIDS" in os.environ:
        Path(os.environ["PLANTED_PIDS"], str(os.getpid())).touch()
    globals()[os.environ["PLANTED"]]()
