# What a backend file with `serve` or `url` starts from, if it extends no backend.
target: runners.backends.server.completions.CompletionsServer
spec: runners.backends.server.spec.ServerSpec
