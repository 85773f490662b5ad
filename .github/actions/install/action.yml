name: Install matrix
description: Makes .venv with the tested versions
runs:
  using: composite
  steps:
    - uses: astral-sh/setup-uv@v7
    - shell: bash
      run: uv venv --python 3.11 && uv pip install -c constraints.txt -e .
