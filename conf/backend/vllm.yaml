description: vLLM's server. On a CPU, plain torch stands in for its compiled kernels
_target_: runners.backends.server.vllm.VllmServer
spec: runners.backends.server.spec.VllmSpec
serve: vllm serve {model} --host 127.0.0.1 --port {port}
options:
  dtype: "{torch_dtype}"
  kv_cache_dtype: auto  # the model's dtype
  tensor_parallel_size: "{ranks}"
  gpu_memory_utilization: 0.5
env:
  VLLM_SERVER_DEV_MODE: "1"  # the routes that `sync` uses
  VLLM_HOST_IP: 127.0.0.1
  VLLM_NO_USAGE_STATS: "1"
  TRITON_F32_DEFAULT: ieee  # not TF32
