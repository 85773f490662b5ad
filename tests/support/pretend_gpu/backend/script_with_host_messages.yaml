script: train.py {model} --count-on-host --backend cuda:nccl,cpu:gloo
