description: An example training script with torchao's fp8 linear layers, for dtype=fp8; zero3 is FSDP2
script: scripts/train_fp8.py --model {model} --dtype {torch_dtype} --fp8 {fp8} --zero {zero}
packages: [torchao]
