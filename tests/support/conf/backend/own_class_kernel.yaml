description: A script whose own model class launches a Triton kernel
script: scripts/own_kernel.py
packages: [triton]
