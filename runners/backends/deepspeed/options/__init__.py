"""Makes DeepSpeed's config in a rank, and checks that each option takes effect."""
