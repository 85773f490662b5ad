description: A Megatron checkpoint that someone else converted
extends: megatron
checkpoint: ${oc.env:CONVERTED}
