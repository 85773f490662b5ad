description: An outside converter builds the model, and its exporter is held to the source
extends: megatron
build: bridge.build
export: bridge.export
