"""Ranking metrics on test sessions, baselines, and the check for overlap with the training sessions."""
