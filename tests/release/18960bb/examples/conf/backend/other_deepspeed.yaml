description: Another DeepSpeed, from pip install --no-deps --target $OTHER_DEEPSPEED deepspeed==0.19.2
extends: deepspeed
env: {PYTHONPATH: "${oc.env:OTHER_DEEPSPEED}"}
