"""The training loop, its steps and optimizer, validation and checkpoints."""
