description: Axolotl, with packed rows
script: axolotl train sft.yml --base-model {model} --output-dir {scratch}/out --bf16 {bf16}
folder: stacks/axolotl
python_if_present: ../../.engines/stacks/axolotl/bin/python
packages: [axolotl]
