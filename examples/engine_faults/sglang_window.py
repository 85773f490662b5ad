"""SGLang 1.0.1 runs Mistral as a Llama, with no sliding window. Run this with its own Python."""

import os
import sys
import tempfile
from unittest.mock import MagicMock

import torch
from transformers import MistralConfig, MistralForCausalLM

os.environ.update(SGLANG_USE_CPU_ENGINE="1", SGLANG_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
os.environ.update(TORCHDYNAMO_DISABLE="1", TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")
sys.modules.update(
    dict.fromkeys(["sgl_kernel", "sgl_kernel.kvcacheio"], MagicMock())
)  # imported, and never called

SIZES = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 2}
PROMPT = list(range(3, 23))


def log_probability(model, token):
    return model(torch.tensor([PROMPT])).logits[0, -1].log_softmax(-1)[token].item()


if __name__ == "__main__":
    import sglang

    torch.manual_seed(0)
    config = MistralConfig(
        num_hidden_layers=1, vocab_size=32, sliding_window=4, initializer_range=0.2, **SIZES
    )
    model = MistralForCausalLM(config)
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        options = {"attention_backend": "torch_native", "skip_tokenizer_init": True, "max_total_tokens": 256}
        engine = sglang.Engine(model_path=folder, device="cpu", dtype="float32", **options)
        greedy = {"max_new_tokens": 1, "temperature": 0}
        reply = engine.generate(input_ids=PROMPT, sampling_params=greedy, return_logprob=True)
        engine.shutdown()
    found, token, _ = reply["meta_info"]["output_token_logprobs"][0]
    error = abs(found - log_probability(model, token))
    model.config.sliding_window = None
    print(
        f"log p's error: found: {error:.3f}  with no window: {abs(found - log_probability(model, token)):.3f}"
    )
