"""What the trainers on megatron-core share: Megatron-LM's own, and Megatron Bridge's."""
