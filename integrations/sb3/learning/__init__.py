"""What happens during `learn()`: α rises, a fine-tuned tree is guarded, and a tree is brought within its limits."""
