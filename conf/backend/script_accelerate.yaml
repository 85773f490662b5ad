description: An example training script, an accelerate loop with SGD; zero1 and zero2 are DeepSpeed's, and zero3 is FSDP2
script: scripts/train_accelerate.py --model {model} --dtype {dtype} --zero {zero}
