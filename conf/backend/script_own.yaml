description: An example training script for model=own, with Muon and a z-loss, under tp and FSDP2
script: scripts/train_own.py --dtype {torch_dtype} --tp {tp} --dp {dp}
