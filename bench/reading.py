"""Time and peak memory of reading and preparing a click log: python -m bench.reading [--clicks 2e6 2e7]

Each log is generated once and then read in a process of its own, so that the peak is that of reading alone.
"""

import argparse
import json
import resource
import sys
import tempfile
import time
from pathlib import Path

from bench.processes import run_in_subprocess
from fastsess.data import read_sessions
from fastsess.data.readers.database import open_database, quote_text

# Five clicks to a session, over 60 days. Neighbouring rows belong to different sessions, and times are not in order.
SECONDS = "1700000000 + session * 5184000 // sessions + (hash(click) % 1200)::BIGINT"
ITEM = "(500000 * pow(hash(click, 1) / 2 ** 64, 3))::INTEGER"
LOGS = {
    "sessions.csv": f"session AS session_id, {ITEM} AS item_id, {SECONDS} AS timestamp",
    "users.csv": f"""md5((session % (sessions // 4))::VARCHAR) AS user_id, 'SKU-' || {ITEM} AS item_id,
        strftime(make_timestamp(({SECONDS}) * 1000000), '%Y-%m-%dT%H:%M:%SZ') AS time, 'view' AS event""",
    "sessions.parquet": f"session AS session_id, {ITEM} AS item_id, to_timestamp({SECONDS}) AS time",
}


def generate_log(path, clicks):
    rows = f"SELECT range AS click, {clicks // 5} AS sessions, range * 7919 % sessions AS session FROM range({clicks})"
    with open_database() as database:
        database.execute(f"COPY (SELECT {LOGS[path.name]} FROM ({rows})) TO {quote_text(path)}")


def measure_reading(path):
    start_time = time.perf_counter()
    sessions = read_sessions(path)
    read_end = time.perf_counter()
    train, _ = sessions.split("7d", min_item_count=5)
    train.hold_out()
    prepare_end = time.perf_counter()
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {
        "log": path.name,
        "clicks": sessions.reading.events,
        "sessions": sessions.reading.sessions,
        "read_seconds": round(read_end - start_time, 2),
        "prepare_seconds": round(prepare_end - read_end, 2),
        "peak_gb": round(peak_bytes / 1e9, 2),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clicks", type=float, nargs="+", default=[2e6, 2e7])
    parser.add_argument("--logs", choices=LOGS, nargs="+", default=list(LOGS))
    arguments = parser.parse_args()
    for name in arguments.logs:
        for clicks in arguments.clicks:
            with tempfile.TemporaryDirectory() as directory:
                run_in_subprocess(generate_log, Path(directory, name), int(clicks))
                print(json.dumps(run_in_subprocess(measure_reading, Path(directory, name))), flush=True)


if __name__ == "__main__":
    main()
