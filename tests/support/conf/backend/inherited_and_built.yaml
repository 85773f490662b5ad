extends: inherited_forward
patches: {after_build: [untested.install_own_norm]}
