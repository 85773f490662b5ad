extends: hf
patches: {after_build: [untested.scale_logits_if_padded]}
known_faults:
  - {reason: Padding scales the logits, checks: [logits], max_error: 1, workaround: {input: {rows: full}}}
