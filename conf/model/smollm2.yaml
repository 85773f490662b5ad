description: SmolLM2-135M-Instruct, a pretrained Llama
source: HuggingFaceTB/SmolLM2-135M-Instruct
