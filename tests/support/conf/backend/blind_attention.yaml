extends: hf
patches: {after_build: [untested.ignore_queries]}
