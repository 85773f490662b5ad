"""The models under test: their traits, their checkpoints and miniatures, and the batches that they read."""
