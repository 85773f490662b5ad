script: train.py {model} --tf32
must_call: [gpu_habits.see_gradient]
