description: SGLang's server. On a CPU it runs its own layers in plain torch
_target_: runners.backends.server.sglang.SglangServer
spec: runners.backends.server.spec.SglangSpec
serve: sglang serve --model-path {model} --host 127.0.0.1 --port {port}
options:
  dtype: "{torch_dtype}"
  kv_cache_dtype: auto  # the model's dtype
  tp_size: "{ranks}"
  mem_fraction_static: 0.5
env:
  SGLANG_RETURN_ORIGINAL_LOGPROB: "1"  # by default they are taken after the temperature
  SGLANG_HOST_IP: 127.0.0.1
  TRITON_F32_DEFAULT: ieee  # not TF32
