description: An example training script for model=own, with torch's pipelining and FSDP2
script: scripts/train_pipeline.py --dtype {torch_dtype} --pp {pp} --dp {dp}
