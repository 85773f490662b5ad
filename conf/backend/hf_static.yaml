description: hf, generating through transformers' static cache
extends: hf
options: {cache_implementation: static}
