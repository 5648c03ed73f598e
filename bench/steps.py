"""Training steps of the packed models and their padded references, batch assembly and optimizer included."""

import functools
import itertools
from typing import NamedTuple

import torch

import fastsess
from bench.generated import DIGINETICA_ITEMS
from bench.padded import build_padded_loss, build_padded_model
from fastsess.data.synthetic import generate_shop
from fastsess.settings import Settings
from fastsess.settings.step_options import StepOptions
from fastsess.training.loader import BatchLoader
from fastsess.training.optimizer import Optimizer
from fastsess.training.schedule import Schedule
from fastsess.training.static_step import STEPPERS

BATCH_SIZES = {"paper": 100, "fast": 512}
# The padded references implement the papers' equations as printed, which these changes to `paper` restore.
PRINTED_ATTRGAU = {"scale": 0, "enriched_scores": False, "leaf_gain": False, "layer_contrast_weight": 5e-4}
PRINTED_EGDLTP = {"scale": 0, "residual": False}


class Model(NamedTuple):
    label: str
    name: str
    attributes: bool = False

    def __str__(self):
        return self.name + "_attrgau" * self.attributes


MODELS = [
    Model("SR-GNN", "srgnn"),
    Model("GC-SAN", "gcsan"),
    Model("TAGNN", "tagnn"),
    Model("SR-GNN with AttrGAU", "srgnn", True),
    Model("EGDLTP-CCL", "egdltp"),
]


@functools.cache
def generate_dataset():
    """Sessions of Diginetica's shape, with one category for each item."""
    sessions, attributes = generate_shop(186_670, DIGINETICA_ITEMS, n_categories=995)
    return sessions, fastsess.read_attributes(
        [
            (attributes.item_ids[item], *attributes.leaves[leaf])
            for item, parent, leaf in attributes.triples
            if attributes.parents[parent] == "category"
        ]
    )


class StepBenchmark:
    """Creates packed and padded step functions that share weights and iterate separately over the same batches."""

    def __init__(self, model, recipe, sessions, attributes, **settings):
        if recipe == "paper":
            settings |= PRINTED_ATTRGAU if model.attributes else PRINTED_EGDLTP if model.name == "egdltp" else {}
        settings = {"batch_size": BATCH_SIZES[recipe]} | settings
        recommender = fastsess.Recommender(model.name, attributes if model.attributes else None, recipe, **settings)
        self.fitted_model = fitted_model = recommender.fit(sessions, max_steps=1, progress=False).fitted_model
        self.network, self.table = fitted_model.network.train(), fitted_model.network.encoder.table
        examples = fitted_model.build_prefixes(sessions, *sessions.get_example_ranges())
        self.loader = BatchLoader(examples, len(fitted_model.catalogue), fitted_model.settings, fitted_model.device)
        self.optimizer = Optimizer(self.network, self.table.weight, fitted_model.settings)

    def _create_loader(self):
        return (
            training_batch for epoch in itertools.count() for training_batch, _, _ in self.loader.iter_epoch(0, epoch)
        )

    def _take_steps(self, compute_loss, options):
        """Yields after each step."""
        loss_sum = self.table.weight.new_zeros((), dtype=torch.float64)
        arguments = compute_loss, self.table, self.optimizer, loss_sum, lambda: None, 0, 0, options.precision
        stepper, schedule = STEPPERS[options.step_mode](*arguments), Schedule.start(Settings(), False)
        while True:
            for _ in stepper.run_epoch(self.loader, schedule):
                schedule.step, schedule.steps = schedule.step + 1, schedule.steps + 1
                yield
            schedule.step = 0

    def create_step(self, precision="float32"):
        device = self.fitted_model.device
        options = StepOptions(precision=precision).resolve(device, True, 1)
        return self._take_steps(self.network, options).__next__

    def create_padded_step(self):
        return self._take_steps(build_padded_loss(self.fitted_model), StepOptions("eager", "float32")).__next__

    def compile_padded_step(self):
        """The padded step under torch.compile, ready for capture.

        It repeats one batch of median length, already padded and on the device, which favours it over `create_step`.
        """
        loader = sorted(
            itertools.islice(self._create_loader(), 9),
            key=lambda training_batch: int(training_batch.batch.lengths.max()),
        )
        model, settings = build_padded_model(self.fitted_model), self.fitted_model.settings
        training_batch = loader[4]._replace(progress=torch.tensor(0.5, device=self.fitted_model.device))
        batch, compute_loss = model.prepare(training_batch), torch.compile(model)
        options = {"weight_decay": settings.weight_decay, "fused": True, "capturable": training_batch.items.is_cuda}
        adam = torch.optim.Adam(self.network.parameters(), settings.learning_rate, **options)

        def take_step():
            with fastsess.backend("torch"):
                compute_loss(training_batch, batch).backward()
            adam.step()
            adam.zero_grad()

        return take_step

    def check_losses_match(self):
        """Assert that the packed and the padded implementation compute the same loss."""
        training_batch, losses = next(self._create_loader()), []
        self.network.eval()
        for compute_loss in (self.network, build_padded_loss(self.fitted_model)):
            torch.manual_seed(0)
            with torch.no_grad():
                losses.append(compute_loss(training_batch))
        self.network.train()
        torch.testing.assert_close(*losses)
