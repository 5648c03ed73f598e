"""The parts of a pipeline that neither peer provides."""

import pandas as pd


def read_training_clicks(log, test_days):
    """The rows of the sessions that have two clicks or more and end before the last `test_days`, oldest first."""
    clicks = pd.read_csv(log, dtype={"item_id": str}, parse_dates=["date"])
    dates = clicks.groupby("session_id")["date"]
    split_time = clicks["date"].max() - pd.Timedelta(days=test_days)
    is_training = (dates.transform("max") <= split_time) & (dates.transform("size") > 1)
    return clicks[is_training].sort_values("date", kind="stable")
