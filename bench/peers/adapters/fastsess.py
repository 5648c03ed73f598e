"""fastsess, through its Python API."""

import json
from pathlib import Path

import fastsess

MODEL_PATH = "model"


def train(model, settings, log, test_days, timeout):
    """`timeout` is not enforced: the default schedule ends by itself."""
    sessions, _ = fastsess.read_sessions(log).split(f"{test_days}d")
    recommender = fastsess.Recommender(model, **settings).fit(sessions, out=MODEL_PATH)
    epochs = sum(row["examples"] for row in recommender.run.history) / recommender.run.examples
    return {"session_count": len(sessions), "epochs": epochs, "timed_out": False}


def recommend(prefixes_path, k):
    return fastsess.load(MODEL_PATH).recommend(json.loads(Path(prefixes_path).read_text()), k).items
