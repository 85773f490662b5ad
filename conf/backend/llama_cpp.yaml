description: llama.cpp's server, on a GGUF file that its converter makes in the cell's dtype
_target_: runners.backends.server.llama_cpp.LlamaCppServer
spec: runners.backends.server.spec.LlamaCppSpec
serve: llama-server --model {gguf} --host 127.0.0.1 --port {port}
options:
  # By default the cache has 16 bits, and flash attention rounds an fp32 cache to those.
  cache_type_k: "{ggml_type}"
  cache_type_v: "{ggml_type}"
  flash_attn: "off"
  parallel: "{slots}"
  ctx_size: "{context}"
  threads: "{threads}"
