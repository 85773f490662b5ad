description: The engines of another virtual environment
extends: megatron
python: ${oc.env:OTHER_PYTHON}
