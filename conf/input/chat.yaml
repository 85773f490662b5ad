description: Messages through the model's own chat template
prompts:
  - [{role: user, content: "who are you?"}]
