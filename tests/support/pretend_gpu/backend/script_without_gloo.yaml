script: train.py {model} --count-on-host
