description: An example training script, a plain PyTorch loop; zero3 is FSDP2
script: scripts/train_torch.py --model {model} --dtype {torch_dtype} --zero {zero}
