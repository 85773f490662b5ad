description: Another release of DeepSpeed, installed into a cached folder
extends: deepspeed
pip: [deepspeed==0.19.2]
