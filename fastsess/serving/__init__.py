"""The HTTP server of `fastsess serve`. It needs the `serve` extra, and never imports training."""
