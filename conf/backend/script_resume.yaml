description: An example training script, a plain loop that saves and resumes; zero3 is FSDP2
script: scripts/train_resume.py --model {model} --dtype {torch_dtype} --zero {zero}
resume_with: --resume latest
