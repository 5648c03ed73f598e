"""RecTools' SASRec and item kNN. Each session is one user."""

import json
import math
import time
from pathlib import Path

import pandas as pd
from implicit.nearest_neighbours import TFIDFRecommender
from pytorch_lightning import Callback, Trainer, seed_everything
from rectools import Columns
from rectools.dataset import Dataset, IdMap, Interactions
from rectools.models import ImplicitItemKNNWrapperModel, SASRecModel, load_model

from bench.peers.adapters.common import read_training_clicks

MODEL_PATH, VOCABULARY_PATH = Path("model.pickle"), Path("item_ids.json")


class CpuTimeout(Callback):
    def __init__(self, timeout):
        self.timeout, self.deadline = timeout, math.inf

    def on_train_start(self, *_):
        self.deadline = time.process_time() + self.timeout

    def on_train_batch_end(self, trainer, *_):
        trainer.should_stop = time.process_time() >= self.deadline


def build_trainer(epochs, timeout):
    options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    return Trainer(accelerator="cpu", max_epochs=epochs, callbacks=[CpuTimeout(timeout)], **options)


def build_dataset(clicks, item_ids):
    """`clicks` has the columns user_id and item_id, in chronological order."""
    clicks = clicks.assign(**{Columns.Weight: 1.0, Columns.Datetime: pd.to_datetime(range(len(clicks)), unit="s")})
    id_maps = IdMap.from_values(clicks[Columns.User].to_numpy()), IdMap.from_values(pd.Series(item_ids).to_numpy())
    return Dataset(*id_maps, Interactions.from_raw(clicks, *id_maps))


def train(model, settings, log, test_days, timeout):
    seed_everything(0, verbose=False)
    clicks = read_training_clicks(log, test_days).rename(columns={"session_id": Columns.User})
    item_ids = clicks[Columns.Item].unique().tolist()
    dataset = build_dataset(clicks[Columns.UserItem], item_ids)
    result = {"session_count": dataset.user_id_map.size, "epochs": None, "timed_out": False}
    if model == "SASRec":
        trainer_arguments = {"epochs": settings["epochs"], "timeout": timeout}
        fitted = SASRecModel(**settings, get_trainer_func=build_trainer, get_trainer_func_kwargs=trainer_arguments)
        trainer = fitted.fit(dataset).fit_trainer
        result |= {"epochs": trainer.global_step / trainer.num_training_batches, "timed_out": trainer.should_stop}
    else:
        fitted = ImplicitItemKNNWrapperModel(TFIDFRecommender(**settings, num_threads=1)).fit(dataset)
    fitted.save(MODEL_PATH)
    VOCABULARY_PATH.write_text(json.dumps(item_ids))  # the kNN model stores item indices only
    return result


def recommend(prefixes_path, k):
    prefixes, item_ids = (json.loads(Path(path).read_text()) for path in (prefixes_path, VOCABULARY_PATH))
    clicks = pd.Series(prefixes, name=Columns.Item).explode().rename_axis(Columns.User).reset_index()
    dataset = build_dataset(clicks[clicks[Columns.Item].isin(item_ids)], item_ids)
    users = dataset.user_id_map.external_ids
    table = load_model(MODEL_PATH).recommend(users, dataset, k, filter_viewed=False, on_unsupported_targets="ignore")
    rankings = [[] for _ in prefixes]
    for user, item in table.sort_values(Columns.Rank)[Columns.UserItem].itertuples(index=False):
        rankings[user].append(item)
    return rankings
