extends: hf
must_call: [untested.never_installed]
