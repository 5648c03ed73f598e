"""A fitted model and the ranking of items with it. Nothing here imports training."""
