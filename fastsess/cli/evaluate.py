"""`fastsess evaluate`: metrics of a saved model."""

from typing import Annotated

import typer

import fastsess
from fastsess.cli.options import (
    Allow,
    AllowOverlap,
    AsJson,
    Cold,
    Data,
    Deny,
    Device,
    ExcludeSeen,
    IgnoreStored,
    ModelDirectory,
)
from fastsess.cli.output import log_message, print_json
from fastsess.cli.reading import Reader, add_reading_options
from fastsess.cli.results import print_report, report_to_json
from fastsess.cli.stored_options import NO_SPLIT, log_removals, read_with_defaults


@add_reading_options()
def evaluate(
    model_directory: ModelDirectory,
    source: Data,
    test: Annotated[str | None, typer.Option(metavar="7d|0.1|none", help="Use only this last part of DATA.")] = None,
    exclude_seen: ExcludeSeen = False,
    allow: Allow = None,
    deny: Deny = None,
    cold: Cold = False,
    allow_overlap: AllowOverlap = False,
    ignore_stored: IgnoreStored = False,
    device: Device = None,
    as_json: AsJson = False,
    *,
    reader: Reader,
) -> None:
    """Evaluate a saved model on test sessions, with three baselines."""
    from fastsess.evaluation.overlap import find_default_split

    recommender = fastsess.load(model_directory, device=device)
    sessions = read_with_defaults(
        reader, source, None if ignore_stored else recommender.fitted_model.provenance.reading_options
    )
    log_removals(sessions)
    if test is None and not (ignore_stored or allow_overlap):
        test = find_default_split(recommender.fitted_model, sessions)
        if test is not None:
            log_message(f"{source} includes the training sessions, so the stored split applies: --test {test}")
    if test not in (None, NO_SPLIT):
        sessions = sessions.split(test)[1]
    report = recommender.report(
        sessions, exclude_seen=exclude_seen, allow=allow, deny=deny, cold=cold, allow_overlap=allow_overlap
    )
    if as_json:
        print_json(report.metrics | report_to_json(report))
    else:
        print_report(recommender.name, report)
