"""The layers that all models share. They read no files and hold no training loop."""
