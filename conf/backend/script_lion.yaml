description: An example training script with an optimizer class of its own and a clip by hand; zero3 is FSDP2
script: scripts/train_lion.py --model {model} --dtype {torch_dtype} --zero {zero}
