"""PaddleFormers' Llama: a port to another framework, whole or split by Paddle's own tp and pp."""
