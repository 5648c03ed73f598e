"""The papers' studies and hyperparameter search."""
