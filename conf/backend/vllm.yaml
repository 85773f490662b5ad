description: vLLM's server. It needs a GPU, and has never run
_target_: runners.backends.server.vllm.VllmServer
spec: runners.backends.server.spec.GpuServerSpec
serve: vllm serve {model} --host 127.0.0.1 --port {port}
options:
  dtype: "{torch_dtype}"
  kv_cache_dtype: auto  # the model's dtype
  tensor_parallel_size: "{ranks}"
  gpu_memory_utilization: 0.5
  enable_prompt_tokens_details: true
env:
  VLLM_SERVER_DEV_MODE: "1"  # the routes that `sync` uses
  VLLM_HOST_IP: 127.0.0.1
  VLLM_NO_USAGE_STATS: "1"
