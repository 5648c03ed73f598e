"""`fastsess demo`: train, evaluate and recommend on synthetic data."""

import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer

import fastsess
from fastsess.cli.options import AsJson
from fastsess.cli.output import escape_text, log_message, print_json
from fastsess.cli.results import print_recommendations, print_report, report_to_json


def demo(
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="Save the model in this directory.")] = None,
    as_json: AsJson = False,
) -> None:
    """Train, evaluate and recommend on a synthetic dataset."""
    from fastsess.data.synthetic import generate_shop

    sessions, attributes = generate_shop(5_000, 400)
    log_message(
        f"This data is synthetic: a generated shop of {len(sessions):,} sessions, with item attributes and click times."
    )
    train, test = sessions.split("7d")
    recommender = fastsess.Recommender("egdltp", attributes, max_clicks=16, width=40, epochs=3).fit(train)
    if out is not None:
        recommender.save(out)
    report, clicks = recommender.report(test), test.to_lists()[0][:3]
    result = recommender.recommend([clicks], k=5)
    if as_json:
        print_json({"synthetic": True, **report_to_json(report), "session": clicks, "items": result.items[0]})
        return
    print("\nOn the last seven days of the synthetic shop:")
    print_report(recommender.name, report)
    print(f"\nAfter clicks on {escape_text(', '.join(map(str, clicks)))}:")
    print_recommendations(result)
    program = sys.argv[0] if Path(sys.argv[0]).name == "fastsess" else "fastsess"
    if out is None:
        print(f"\nTo serve this model, repeat the demo with --out DIR, and run: {program} serve DIR --port 8000")
    else:
        print(f"\nServe this model over HTTP:\n    {escape_text(shlex.join([program, 'serve', str(out)]))} --port 8000")
