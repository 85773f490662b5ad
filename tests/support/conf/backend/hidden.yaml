extends: hf
patches: {after_build: [tabulate.tabulate]}
