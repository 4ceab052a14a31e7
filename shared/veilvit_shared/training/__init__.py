"""Fine-tuning. `loop` has the one training loop."""
