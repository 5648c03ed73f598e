"""`fastsess train`: fit a model and save it."""

import os
import time
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import fastsess
from fastsess.cli.options import (
    AllowOverlap,
    AsJson,
    Data,
    Device,
    IgnoreStored,
    Items,
    MinItemCount,
    Model,
    Recipe,
    SettingOverrides,
    Test,
    parse_overrides,
)
from fastsess.cli.output import log_message, print_json
from fastsess.cli.reading import Reader, add_reading_options
from fastsess.cli.results import print_report, report_to_json
from fastsess.cli.startup import import_without_gc, start_cuda_initialization
from fastsess.cli.stored_options import NO_SPLIT, log_removals, read_with_defaults
from fastsess.errors import InputError
from fastsess.settings.step_options import Precision, StepMode

if TYPE_CHECKING:
    from fastsess.training.resuming import RunRecord


@add_reading_options(attributes=True)
def train(
    source: Data,
    out: Annotated[Path, typer.Option(metavar="DIR", help="Directory for the model, checkpoints and metrics.")],
    model: Model = None,
    items: Items = None,
    recipe: Recipe = None,
    test: Test = None,
    min_item_count: MinItemCount = 1,
    seed: Annotated[int | None, typer.Option(metavar="N", min=0, max=2**63 - 1, show_default="0")] = None,
    max_steps: Annotated[int | None, typer.Option(metavar="N", help="Stop there; --resume continues.")] = None,
    overrides: SettingOverrides = None,
    resume: Annotated[bool, typer.Option("--resume", help="Continue the run in --out, with its settings.")] = False,
    start: Annotated[Path | None, typer.Option("--from", metavar="DIR", help="Warm start from a saved model.")] = None,
    allow_overlap: AllowOverlap = False,
    ignore_stored: IgnoreStored = False,
    device: Device = None,
    step_mode: Annotated[StepMode, typer.Option(help="How steps run; auto takes a CUDA graph on a GPU.")] = "auto",
    precision: Annotated[Precision, typer.Option(help="bfloat16 is mixed precision, on a GPU.")] = "float32",
    tensorboard: Annotated[Path | None, typer.Option(metavar="DIR", help="For TensorBoard event files.")] = None,
    as_json: AsJson = False,
    *,
    reader: Reader,
) -> None:
    """Train a model and save it; with a test set, evaluate it too."""
    started = time.perf_counter()
    if start is not None and (model or recipe):
        raise InputError("--from takes the model and the recipe from that directory; omit --model and --recipe")
    import_without_gc("fastsess.training.fitting")
    settings = parse_overrides(overrides)
    from fastsess.evaluation import overlap
    from fastsess.training.callbacks import check_tensorboard_directory

    if tensorboard is not None:
        check_tensorboard_directory(tensorboard.expanduser(), out.expanduser())
    is_first_process = os.environ.get("RANK", "0") == "0"
    record = _check_output_directory(out.expanduser(), resume, is_first_process)
    if record is not None and (record.is_checkpoint or record.matches(model, recipe, seed)):
        model, recipe, seed = model or record.model_name, recipe or record.recipe, record.seed if seed is None else seed
    else:
        record = None
    if start is None:
        recommender = fastsess.Recommender(model, None, recipe or "fast", seed or 0, device)
    else:
        recommender = fastsess.load(start, device=device)
        recommender.seed = seed or 0
    start_cuda_initialization(recommender.device)
    base_model = None if start is None else recommender.fitted_model
    has_attributes = bool(items) or recommender.attributes is not None
    recommender.spec.update_settings(recommender.settings, settings, has_attributes)  # fail before the data is read

    origin = None if ignore_stored else record or base_model
    defaults = None if origin is None else origin.provenance.reading_options
    sessions = read_with_defaults(reader, source, defaults, is_first_process)
    applied_options = (sessions.reading and sessions.reading.options) or reader.log_options
    attributes = replace(reader, log_options=applied_options).read_attributes(items, source)
    if start is None:  # the recipe depends on whether there are attributes
        recommender, attributes = fastsess.Recommender(model, attributes, recipe or "fast", seed or 0, device), None
    recommender.configure(**settings)
    if test is None and origin is not None:
        test = record.provenance.split if record else overlap.find_default_split(recommender.fitted_model, sessions)
        if test is not None and is_first_process:
            log_message(f"the stored split applies: --test {test}")
    test_reader = replace(reader, log_options=reader.log_options | {"defaults": defaults})
    sessions, test_sessions = test_reader.split(sessions, None if test == NO_SPLIT else test, min_item_count)
    if test_sessions is not None and not allow_overlap:
        overlap.check_test_before_training(sessions, test_sessions, base_model)
    if is_first_process:
        log_removals(sessions)
        if (listed_attributes := attributes or recommender.attributes) is not None:
            log_message(f"attribute fields: {', '.join(listed_attributes.list_fields())}")
    recommender.fit(
        sessions,
        attributes=attributes,
        out=out,
        resume=resume,
        max_steps=max_steps,
        step_mode=step_mode,
        precision=precision,
        tensorboard=tensorboard,
    )
    if not is_first_process:
        return
    assert recommender.run is not None
    report = (
        None if test_sessions is None else recommender.report(test_sessions, allow_overlap=True)
    )  # checked before training
    if as_json:
        result = {"model": recommender.name, "recipe": recommender.recipe, "out": str(out), **asdict(recommender.run)}
        result["attribute_fields"] = [] if recommender.attributes is None else recommender.attributes.parents
        print_json(result | (report_to_json(report) if report else {}) | {"seconds": time.perf_counter() - started})
    elif report is not None:
        print_report(recommender.name, report)


def _check_output_directory(directory: Path, resume: bool, is_first_process: bool) -> "RunRecord | None":
    """Fail as `fit` would, but before the data is read. With `resume`, return the run that `directory` records."""
    from fastsess.serialization.locking import lock_output_directory
    from fastsess.training import resuming

    if is_first_process:
        with lock_output_directory(directory):
            if not resume:
                resuming.check_no_checkpoint(directory)
    return resuming.read_run_record(directory) if resume else None
