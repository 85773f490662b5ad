extends: hf
must_call: [untested.OwnNorm]
