"""One module per library, which runs in that library's environment and must therefore be valid Python 3.11.

Each defines two functions, which keep the model in the working directory:

- `train(model, settings, log, test_days, timeout)` trains on the sessions that end before the last `test_days`,
  for at most `timeout` CPU seconds. It saves the model and returns `session_count`, `epochs` and `timed_out`.
- `recommend(prefixes_path, k)` loads the model and returns up to k item ids, as text, for each prefix.
"""
