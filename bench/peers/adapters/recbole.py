"""RecBole's sequential models, trained by its own `Trainer` with the full softmax."""

import contextlib
import json
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import torch
from recbole.config import Config
from recbole.data import create_dataset
from recbole.data.interaction import Interaction
from recbole.data.utils import get_dataloader
from recbole.utils import get_model, get_trainer, init_seed

from bench.peers.adapters.common import read_training_clicks

CHECKPOINT_PATH, VOCABULARY_PATH = Path("model.pth"), Path("item_ids.json")
DATASET_NAME = "clicks"
BASE_SETTINGS = {
    "data_path": ".",
    "USER_ID_FIELD": "session_id",
    "load_col": None,
    "eval_args": {"split": {"RS": [1, 0, 0]}, "group_by": "none", "order": "TO", "mode": "full"},
    "train_neg_sample_args": None,
    "use_gpu": False,
}


def build_trainer(model, settings, clicks):
    """Return a trainer and its data loader for `clicks`, a frame of session_id and item_id in chronological order."""
    # RecBole stores times as float32, which would tie epoch seconds. Row numbers are exact up to 2**24.
    columns = {"session_id:token": clicks["session_id"], "item_id:token": clicks["item_id"]}
    atomic_file = pd.DataFrame(columns | {"timestamp:float": range(len(clicks))})
    Path(DATASET_NAME).mkdir()
    atomic_file.to_csv(f"{DATASET_NAME}/{DATASET_NAME}.inter", sep="\t", index=False)
    config = Config(model, DATASET_NAME, config_dict=BASE_SETTINGS | settings)
    init_seed(config["seed"], config["reproducibility"])
    dataset = create_dataset(config).build()[0]
    loader = get_dataloader(config, "train")(config, dataset, None, shuffle=True)
    trainer = get_trainer(config["MODEL_TYPE"], model)(config, get_model(model)(config, dataset))
    return trainer, loader


def run_trainer(trainer, loader, should_stop):
    """Train until `should_stop()`, which is called after each step, returns true. Return the number of steps."""
    step_count = 0

    def count_step(*_):
        nonlocal step_count
        step_count += 1
        if should_stop():
            raise TimeoutError

    trainer.optimizer.register_step_post_hook(count_step)
    with contextlib.suppress(TimeoutError):
        trainer.fit(loader, verbose=False, saved=False)
    return step_count


def train(model, settings, log, test_days, timeout):
    clicks = read_training_clicks(log, test_days)
    trainer, loader = build_trainer(model, settings, clicks)
    deadline = time.process_time() + timeout
    epochs = run_trainer(trainer, loader, lambda: time.process_time() >= deadline) / len(loader)
    trainer._save_checkpoint(int(epochs), verbose=False, saved_model_file=CHECKPOINT_PATH)
    VOCABULARY_PATH.write_text(json.dumps(loader._dataset.field2id_token["item_id"].tolist()))
    return {"session_count": clicks["session_id"].nunique(), "epochs": epochs, "timed_out": epochs < trainer.epochs}


@torch.no_grad()
def recommend(prefixes_path, k):
    checkpoint = torch.load(CHECKPOINT_PATH, weights_only=False)  # written by `train`
    config, item_ids = checkpoint["config"], json.loads(VOCABULARY_PATH.read_text())
    network = get_model(config["model"])(config, SimpleNamespace(num=lambda _field: len(item_ids))).eval()
    network.load_state_dict(checkpoint["state_dict"])
    item_indices, max_length = {item: index for index, item in enumerate(item_ids)}, config["MAX_ITEM_LIST_LENGTH"]
    prefixes = [
        [item_indices[item] for item in prefix if item in item_indices][-max_length:]
        for prefix in json.loads(Path(prefixes_path).read_text())
    ]
    lengths = torch.tensor([max(1, len(prefix)) for prefix in prefixes])
    padded = torch.tensor([prefix + [0] * (max_length - len(prefix)) for prefix in prefixes])
    rankings = []
    for rows in torch.arange(len(prefixes)).split(config["eval_batch_size"]):
        interaction = Interaction({network.ITEM_SEQ: padded[rows], network.ITEM_SEQ_LEN: lengths[rows]})
        rankings += (network.full_sort_predict(interaction)[:, 1:].topk(k).indices + 1).tolist()  # 0 is padding
    return [
        [item_ids[i] for i in ranking] if prefix else [] for prefix, ranking in zip(prefixes, rankings, strict=True)
    ]


def time_steps(model, settings, sessions_path):
    """After each step, print its CPU seconds and wait for a line on standard input. Stops at the end of input."""
    sessions = pd.Series(json.loads(Path(sessions_path).read_text()), name="item_id")
    trainer, loader = build_trainer(model, settings, sessions.explode().rename_axis("session_id").reset_index())
    sizes = {"item_count": trainer.model.n_items - 1, "example_count": loader.sample_size}
    start_time = time.process_time()

    def report_step():
        nonlocal start_time
        print(json.dumps(sizes | {"seconds": time.process_time() - start_time}), file=sys.__stdout__, flush=True)
        is_finished = not sys.stdin.readline()
        start_time = time.process_time()
        return is_finished

    return run_trainer(trainer, loader, report_step)
