"""`Recommender`: fit, evaluate, recommend, save and load, with the caller's item ids."""

import contextlib
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from numpy.typing import NDArray

from fastsess.batching.batch import to_device
from fastsess.data import Attributes, read_attributes, read_sessions
from fastsess.data.catalogue import IdMap
from fastsess.data.ids import Id
from fastsess.data.readers.sources.frames import is_frame
from fastsess.errors import InputError
from fastsess.evaluation.evaluator import Evaluation, Metrics, Report
from fastsess.evaluation.metrics import CUTOFFS
from fastsess.evaluation.overlap import check_no_overlap, find_default_split
from fastsess.inference.fitted_model import FittedModel
from fastsess.inference.host_query import to_tensor_query
from fastsess.inference.item_filter import ItemFilter
from fastsess.inference.ranking import iter_queries
from fastsess.inference.recommendations import Recommendations
from fastsess.inference.requests import build_recommend_request, build_similar_request, run_requests
from fastsess.inference.streaming import WriteSummary, iter_input_chunks, write_in_chunks
from fastsess.registry import BackboneFactory, get_default_model, get_model_name, get_model_spec
from fastsess.serialization.locking import lock_output_directory
from fastsess.serialization.model_io import load_model, save_model
from fastsess.settings.step_options import Precision, StepMode, StepOptions
from fastsess.utils.arguments import validate_cutoffs, validate_integer
from fastsess.utils.devices import choose_device

if TYPE_CHECKING:
    from fastsess.training.fitting import Run

PathLike = str | os.PathLike[str]


class Recommender:
    """A next-item model that takes and returns the caller's own item ids.

    Every `sessions` parameter accepts any source that `read_sessions` does. The examples of the methods use the `model`
    that is fitted below.

    Args:
        model: A registered model name, such as "srgnn", or a `Backbone` subclass whose constructor takes the width.
            By default "pospool", or "srgnn" under the "paper" recipe; `fit(resume=True)` then takes the stored model.
        attributes: Any source that `read_attributes` accepts. If given, the model is wrapped in AttrGAU.
        recipe: "fast" or "paper", which selects the default settings.
        seed: The seed of the initial weights and of the batch order.
        device: The device for training and inference. By default, a GPU if there is one.
        settings: Overrides of the recipe's settings; docs/settings.md lists them.

    Raises:
        InputError: The model, recipe or a setting is unknown, or a value is out of range.

    Example:
        >>> sessions = [["shirt", "tie"], ["boots", "socks"]] * 50
        >>> model = fastsess.Recommender("srgnn", width=8).fit(sessions, progress=False)
        >>> model
        Recommender(srgnn, fast, 4 items)
    """

    def __init__(
        self,
        model: str | BackboneFactory | None = None,
        attributes: Any = None,
        recipe: str = "fast",
        seed: int = 0,
        device: str | torch.device | None = None,
        **settings: Any,
    ) -> None:
        self._is_model_specified = model is not None
        self.model = get_default_model(recipe) if model is None else model
        self.spec, self.recipe, self.device = get_model_spec(self.model), recipe, choose_device(device)
        self.seed = validate_integer("seed", seed, 0, 2**63 - 1)
        self.attributes = None if attributes is None else read_attributes(attributes)
        self.settings = self._default_settings = self.spec.get_recipe_settings(recipe, self.attributes is not None)
        self._configured_names: set[str] = set()
        self.run: Run | None = None  # the history of the last `fit`
        self._fitted_model: FittedModel | None = None
        self.configure(**settings)

    def __repr__(self) -> str:
        state = "not fitted" if self._fitted_model is None else f"{len(self._fitted_model.catalogue):,} items"
        return f"Recommender({self.name}{' with AttrGAU' * (self.attributes is not None)}, {self.recipe}, {state})"

    @property
    def name(self) -> str:
        """The registered model name, or "custom" for a user-defined backbone."""
        return get_model_name(self.model)

    @property
    def fitted_model(self) -> FittedModel:
        """The immutable network, catalog and settings. Raises `InputError` before `fit`."""
        if self._fitted_model is None:
            raise InputError("the model is not fitted yet: call fit() or fastsess.load()")
        return self._fitted_model

    @property
    def item_ids(self) -> list[Id]:
        """The ids of the items with training clicks, in the row order of `item_vectors`."""
        return self.fitted_model.catalogue.ids.tolist()

    @property
    def cold_item_ids(self) -> list[Id]:
        """The ids of the items that have only attributes. Sessions may contain them; `cold=True` ranks them."""
        return self.fitted_model.item_id_map.ids[len(self.fitted_model.catalogue) :].tolist()

    def configure(self, **changes: Any) -> Self:
        """Change settings for the next `fit`.

        Args:
            changes: New values by setting name.

        Returns:
            This recommender.

        Raises:
            InputError: A setting is unknown or out of range, or would change the architecture of a fitted model.

        Example:
            >>> fastsess.Recommender().configure(epochs=3).settings.epochs
            3
        """
        settings = self.spec.update_settings(self.settings, changes, self.attributes is not None)
        if self._fitted_model is not None:
            settings.require_same_architecture(self.settings)
        self.settings, self._configured_names = settings, self._configured_names | changes.keys()
        return self

    def fit(
        self,
        sessions: Any,
        *,
        attributes: Any = None,
        out: PathLike | None = None,
        resume: bool = False,
        max_steps: int | None = None,
        progress: bool = True,
        step_mode: StepMode = "auto",
        precision: Precision = "float32",
        on_epoch: Callable[[dict[str, Any]], object] | None = None,
        tensorboard: PathLike | None = None,
    ) -> Self:
        """Train on `sessions`. A fitted or loaded model is warm-started, and its catalog is extended with new items.

        If training fails, the recommender is unchanged.

        Args:
            sessions: The training sessions.
            attributes: Rows that extend or replace the model's attributes.
            out: The output directory for checkpoints, metrics and the final model.
            resume: Continue from the checkpoint in `out`, with its stored settings. A finished run is only loaded.
            max_steps: Stop after this many steps; the run can be resumed.
            progress: Print progress to standard error.
            step_mode: "eager", "static" (fixed shapes) or "graph" (a CUDA graph of the static step). "auto" selects
                "graph" for a built-in model on a GPU.
            precision: "float32", or "bfloat16" for mixed precision on a GPU.
            on_epoch: Called after each epoch with its row of `run.history`. An exception from it stops the run.
            tensorboard: A directory for TensorBoard event files of those rows. Needs the tensorboard extra.

        Returns:
            This recommender. Its `run` attribute has the training history.

        Raises:
            InputError: The data has no training example, or `out` is locked or holds an incompatible run.
            DivergenceError: The loss is NaN.

        Example:
            >>> fastsess.Recommender(width=8, epochs=2).fit([["a", "b", "c"]], progress=False).item_ids
            ['a', 'b', 'c']
        """
        # Imported here, so that a process that only loads a model and recommends never imports training.
        from fastsess.training import callbacks, checkpoint, distributed, fitting, indexing, resuming

        if resume and out is None:
            raise InputError("resume=True needs out=, the directory that holds the checkpoint")
        max_steps = None if max_steps is None else validate_integer("max_steps", max_steps, 1)
        directory = None if out is None else Path(out).expanduser()
        is_first_process = distributed.init_process_group(self.device)[0] == 0
        log_directory = Path(tensorboard).expanduser() if tensorboard is not None and is_first_process else None
        with (
            lock_output_directory(directory) if directory and is_first_process else contextlib.nullcontext(),
            callbacks.open_callbacks(on_epoch if is_first_process else None, log_directory, directory) as receivers,
        ):
            if directory is not None and not resume:
                resuming.check_no_checkpoint(directory)
            attributes = self._merge_attributes(attributes)
            config = fitting.RunConfig(
                self.model, self.recipe, self.seed, self.settings, attributes, self._fitted_model
            )
            if directory is not None and resume and not self._is_model_specified:
                config = resuming.restore_model_name(directory, config, self._get_specified_settings())
            record = resuming.read_run_record(directory) if directory is not None and resume else None
            origin = record or self._fitted_model
            train, model = (
                read_sessions(
                    sessions, defaults=None if origin is None else origin.provenance.reading_options
                ).prepared(),
                None,
            )
            if directory is not None and resume:
                arguments = (directory, config, self._get_specified_settings(), train, self.device)
                if checkpoint.has_checkpoint(directory):
                    config = resuming.restore_config(*arguments)
                else:
                    model = resuming.load_finished_model(*arguments)
            if directory is not None and model is not None:
                self.run = fitting.describe_finished_run(model, train, directory, progress and is_first_process)
            elif not get_model_spec(config.model).is_trainable:
                model, self.run = indexing.index_sessions(config, train, self.device, directory, progress)
            else:
                options = StepOptions(step_mode, precision)
                model, self.run = fitting.train(
                    config, train, self.device, directory, resume, max_steps, progress, options, receivers
                )
        self._adopt_model(model)
        return self

    def add_cold_items(self, attributes: Any) -> Self:
        """Add items by their attributes, without training. No other item's score changes.

        Args:
            attributes: Any source that `read_attributes` accepts. Rows of items with training clicks are ignored.

        Returns:
            This recommender.

        Raises:
            InputError: The model does not support cold items, no item is new, or a new item shares no attribute value
                with a clicked item.

        Example:
            >>> colors = {"a": {"color": "red"}, "b": {"color": "red"}}
            >>> model = fastsess.Recommender(attributes=colors, width=8).fit([["a", "b"]], progress=False)
            >>> model.add_cold_items({"new": {"color": "red"}}).cold_item_ids
            ['new']
        """
        model = self.fitted_model
        model.settings.require_cold_items(model.attributes is not None)
        assert model.attributes is not None and model.clicked_attributes is not None
        added = read_attributes(attributes).align_with(model.attributes)
        new = added.item_ids[model.catalogue.get_indices(added.item_ids) < 0]
        if not len(new):
            raise InputError("all these items have training clicks; give their attributes to fit()")
        matched = added.select_cold_items(model.clicked_attributes)
        unmatched = new if matched is None else new[IdMap(matched.item_ids).get_indices(new) < 0]
        if len(unmatched):
            scope = "no new item shares an" if matched is None else f"{len(unmatched):,} of the new items share no"
            raise InputError(
                f"{scope} attribute value with a clicked item: {', '.join(map(repr, unmatched[:10]))}"
                f"{', …' * (len(unmatched) > 10)}. Remove these items, or give them a value that the model knows"
            )
        self.attributes = model.attributes.merge_with(added.for_items(new))
        self._fitted_model = replace(model, attributes=self.attributes)
        return self

    def evaluate(
        self,
        sessions: Any,
        k: int | Sequence[int] = CUTOFFS,
        *,
        exclude_seen: bool = False,
        allow: Any = None,
        deny: Any = None,
        cold: bool = False,
        allow_overlap: bool = False,
    ) -> Metrics:
        """Compute ranking metrics. Every click after a session's first is a target; a filtered target is a miss.

        Args:
            sessions: The test sessions. A split directory means its test set, and the training log its stored split.
            k: One cutoff or several.
            exclude_seen: As in `recommend`.
            allow: As in `recommend`.
            deny: As in `recommend`.
            cold: As in `recommend`.
            allow_overlap: Accept sessions that the model was trained on.

        Returns:
            HR, MRR, NDCG and coverage as fractions, keyed like "hr@20", and counts of examples and unknown items.

        Raises:
            InputError: `sessions` overlap the training data, or `k` or a filter is invalid.

        Example:
            >>> metrics = model.evaluate([["shirt", "tie"], ["shirt", "unknown"]], k=4)
            >>> metrics["hr@4"], metrics["unknown_targets"]
            (0.5, 1)
        """
        item_filter = ItemFilter.from_arguments(self.fitted_model, cold, exclude_seen, allow, deny)
        return self._build_evaluation(sessions, k, item_filter, allow_overlap).compute_metrics()

    def report(
        self,
        sessions: Any,
        k: int | Sequence[int] = CUTOFFS,
        *,
        exclude_seen: bool = False,
        allow: Any = None,
        deny: Any = None,
        cold: bool = False,
        allow_overlap: bool = False,
    ) -> Report:
        """Compute the metrics of `evaluate` for the model, for three baselines, and for slices of the targets.

        Args:
            sessions: As in `evaluate`.
            k: As in `evaluate`.
            exclude_seen: As in `recommend`.
            allow: As in `recommend`.
            deny: As in `recommend`.
            cold: As in `recommend`.
            allow_overlap: As in `evaluate`.

        Returns:
            A report with `metrics` and their `intervals`. Its `baselines` and `slices` map names to metrics.

        Raises:
            InputError: As in `evaluate`.

        Example:
            >>> list(model.report([["shirt", "tie"]]).baselines)
            ['popularity', 'transitions', 'recency']
        """
        item_filter = ItemFilter.from_arguments(self.fitted_model, cold, exclude_seen, allow, deny)
        return self._build_evaluation(sessions, k, item_filter, allow_overlap).build_report()

    def recommend(
        self,
        sessions: Any,
        k: int = 20,
        *,
        times: Any = None,
        exclude_seen: bool = False,
        allow: Any = None,
        deny: Any = None,
        cold: bool = False,
        where: Any = None,
        where_not: Any = None,
        max_per: Mapping[str, int] | None = None,
        candidates: Any = None,
        explain: bool = False,
    ) -> Recommendations:
        """Return the top k next items of each session. Unknown clicks are skipped; filters apply first.

        Args:
            sessions: The sessions, each with its oldest click first.
            k: The maximum number of items per session.
            times: Epoch seconds or datetimes, in the shape of `sessions`.
            exclude_seen: Exclude the items in the session.
            allow: Rank only these ids: a list, a data frame or the path of a file.
            deny: Exclude these ids, given like `allow`.
            cold: Also rank the items that have attributes and no training click.
            where: Rank only items that have, in every given field, the value or one of a list of values:
                `{"category": ["shoes", "socks"]}`. A list holds one such mapping, or None, per session.
            where_not: Exclude the items that have any of these values, given like `where`.
            max_per: The maximum number of results per value of each given field: `{"brand": 2}`.
            candidates: One list of ids, or None, per session. Only these are ranked; unknown ids are omitted.
            explain: Split each score into the terms of `Recommendations.explanations`.

        Returns:
            One row per session. A session without a known click gets the most clicked items.

        Raises:
            InputError: The model is not fitted, or an argument is invalid.

        Example:
            >>> result = model.recommend([["shirt"], ["unknown"]], k=1, exclude_seen=True)
            >>> result.items[0], result.fallback.tolist()
            (['tie'], [False, True])
        """
        filters = {"exclude_seen": exclude_seen, "allow": allow, "deny": deny, "cold": cold}
        filters |= {"where": where, "where_not": where_not, "max_per": max_per, "candidates": candidates}
        request = build_recommend_request(self.fitted_model, sessions, k, times, explain, **filters)
        return run_requests(self.fitted_model, [request])[0]

    def similar(self, items: Iterable[Id], k: int = 20, **filters: Any) -> Recommendations:
        """Return the k other items whose vectors have the highest cosine similarity to each item's.

        Args:
            items: The item ids to query.
            k: The maximum number of results per item.
            filters: `allow`, `deny`, `cold`, `where`, `where_not`, `max_per` and `candidates`, as in `recommend`.

        Returns:
            One row per item, with `items` as its `session_ids`. An unknown item gets the most clicked items, and is
            marked in `fallback`.

        Raises:
            InputError: The model is not fitted, or an argument is invalid.

        Example:
            >>> sorted(model.similar(["shirt"], deny=["socks"]).items[0])
            ['boots', 'tie']
        """
        return run_requests(self.fitted_model, [build_similar_request(self.fitted_model, items, k, **filters)])[0]

    def write_recommendations(
        self, sessions: Any, path: PathLike, k: int = 20, *, progress: bool = True, **options: Any
    ) -> WriteSummary:
        """Write `recommend(...).columns()` to a file atomically, reading a log and writing in chunks.

        Args:
            sessions: As in `recommend`.
            path: A name that ends in .csv, .csv.gz, .tsv or .parquet.
            k: As in `recommend`.
            progress: Show a progress bar on standard error, if that is a terminal.
            options: The keyword arguments of `recommend`.

        Returns:
            The numbers of sessions and of fallback sessions.

        Raises:
            InputError: An argument is invalid, or the file cannot be written.

        Example:
            >>> model.write_recommendations([["shirt"], []], "next.parquet", k=2)
            WriteSummary(session_count=2, fallback_count=1)
        """
        chunks = iter_input_chunks(sessions, options, self.fitted_model.provenance.reading_options)
        return write_in_chunks(self.fitted_model, chunks, k, options, Path(path).expanduser(), progress)

    def set_filter_attributes(self, attributes: Any) -> Self:
        """Set the attributes that `where`, `where_not` and `max_per` refer to, in place of the model's own.

        They change no score, are not saved, and apply until the next `fit`.

        Args:
            attributes: Any source that `read_attributes` accepts.

        Returns:
            This recommender.

        Raises:
            InputError: No row of `attributes` matches an item of the model.

        Example:
            >>> model.save("saved")
            >>> loaded = fastsess.load("saved").set_filter_attributes({"boots": {"category": "shoes"}})
            >>> loaded.recommend([["shirt"]], where={"category": "shoes"}).items
            [['boots']]
        """
        model = replace(self.fitted_model, filter_attributes=read_attributes(attributes))
        _ = model.attribute_index  # validates the attributes
        self._fitted_model = model
        return self

    def item_vectors(self, *, cold: bool = False) -> NDArray[np.float32]:
        """Return the item vectors for an inner-product index.

        Args:
            cold: Append the rows of `cold_item_ids` to those of `item_ids`.

        Returns:
            [items, width + 1]. The last column is the item's score offset.

        Raises:
            InputError: `cold` is set, and the model does not support cold items.

        Example:
            >>> model.item_vectors().shape
            (4, 9)
        """
        model = self._get_vector_model()
        vectors = torch.cat([model.vectors.candidates, model.item_offset.unsqueeze(1)], 1)
        return vectors[: model.count_candidates(cold)].detach().cpu().numpy()

    def session_vectors(self, sessions: Any, *, times: Any = None) -> NDArray[np.float32]:
        """Return the query vectors for an index of `item_vectors`.

        The inner product is the score without target attention and the repeat and co-occurrence terms.

        Args:
            sessions: As in `recommend`.
            times: As in `recommend`.

        Returns:
            [sessions, width + 1]. The last column is 1; the row of a session without a known click is zero.

        Raises:
            InputError: The model is not fitted, or `times` does not match `sessions`.

        Example:
            >>> model.session_vectors([["shirt"], []])[:, -1].tolist()
            [1.0, 0.0]
        """
        model = self._get_vector_model()
        prefixes, _ = model.read_prefixes(sessions, times)
        vectors = torch.zeros(len(prefixes), model.settings.width + 1, dtype=torch.float32, device=model.device)
        for rows, query, _ in iter_queries(model, prefixes):
            x = to_tensor_query(query).x.float()
            vectors[to_device(rows, model.device)] = torch.nn.functional.pad(x, (0, 1), value=1)
        return vectors.cpu().numpy()

    def save(self, path: PathLike) -> None:
        """Write the model atomically to a self-contained directory.

        Args:
            path: A directory that is missing, empty, or holds a model to replace.

        Raises:
            InputError: `path` holds other files, or another process is writing to it.

        Example:
            >>> model.save("saved")
            >>> fastsess.load("saved").item_ids == model.item_ids
            True
        """
        model, directory = self.fitted_model, Path(path).expanduser()
        with lock_output_directory(directory):
            save_model(model, directory)

    def _get_vector_model(self) -> FittedModel:
        if not self.spec.is_trainable:
            raise InputError(f"{self.name} has no item or session vectors; use recommend() or similar()")
        return self.fitted_model

    def _adopt_model(self, model: FittedModel) -> None:
        self._fitted_model, self.attributes, self._configured_names = model, model.attributes, set()
        self.settings = self._default_settings = model.settings
        self.model, self.spec, self._is_model_specified = model.model, get_model_spec(model.model), True

    def _get_specified_settings(self) -> set[str]:
        """Return the names of the settings that were set since construction, loading or the last `fit`."""
        defaults = vars(self._default_settings)
        return self._configured_names | {name for name, value in vars(self.settings).items() if value != defaults[name]}

    def _merge_attributes(self, new_attributes: Any) -> Attributes | None:
        if new_attributes is None:
            return self.attributes
        if self.attributes is None:
            raise InputError("this model has no attributes; give them to a new Recommender")
        return self.attributes.merge_with(read_attributes(new_attributes))

    def _build_evaluation(self, source: Any, k: Any, item_filter: ItemFilter, allow_overlap: bool) -> Evaluation:
        model, cutoffs = self.fitted_model, validate_cutoffs(k)
        sessions = read_sessions(source, defaults=model.provenance.reading_options)
        test = sessions if sessions.test is None else sessions.test
        if not allow_overlap:
            is_table = isinstance(source, str | os.PathLike) or is_frame(source)
            if is_table and (split := find_default_split(model, sessions)):
                test = sessions.split(split)[1]
            check_no_overlap(model.session_hashes, test)
        return Evaluation(model, test, cutoffs, item_filter)


def load(
    path: PathLike, *, device: str | torch.device | None = None, backbone: BackboneFactory | None = None
) -> Recommender:
    """Load a saved model. This imports no training code.

    Args:
        path: A directory written by `Recommender.save` or `fit(out=)`.
        device: By default, a GPU if there is one.
        backbone: The user-defined backbone class, if the model was trained with one.

    Returns:
        A fitted recommender.

    Raises:
        InputError: The directory is not a model, is corrupt, is from a newer release, or mismatches `backbone`.

    Example:
        >>> model.save("saved")
        >>> fastsess.load("saved", device="cpu")
        Recommender(srgnn, fast, 4 items)
    """
    model = load_model(Path(path).expanduser(), choose_device(device), backbone)
    recommender = Recommender(model.model, model.attributes, model.recipe, model.seed, model.device)
    recommender._adopt_model(model)
    return recommender
