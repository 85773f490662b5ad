extends: hf
must_call: [planted.never_called]
