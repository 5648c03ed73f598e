"""The directory format of saved models and checkpoints."""
