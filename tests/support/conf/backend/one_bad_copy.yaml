extends: hf
patches: {after_build: [planted.spoil_one_logit_on_rank_one]}
