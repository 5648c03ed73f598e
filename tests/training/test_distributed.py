import torch

import fastsess
from tests.helpers import MODELS, ROOT, get_dataset, run_python
from tests.training.distributed_worker import record_gradients


def test_two_gloo_processes_match_single_process_gradients_and_metrics(tmp_path):
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    run = run_python(*launcher, "-m", "tests.training.distributed_worker", tmp_path, cwd=ROOT)
    assert run.returncode == 0, run.stderr
    first, second = (torch.load(tmp_path / f"rank{rank}.pt") for rank in range(2))
    for name in MODELS:
        expected = record_gradients(name)
        assert len(expected) == 2
        torch.testing.assert_close(first[name]["gradients"], expected)
        torch.testing.assert_close(first[name]["weights"], second[name]["weights"], atol=0, rtol=0)
        assert first[name]["weights"]["ranker"].any()
        one_rank = fastsess.load(tmp_path / name, device="cpu").evaluate(
            get_dataset()[0].take(slice(101)), allow_overlap=True
        )
        assert first[name]["metrics"] == second[name]["metrics"] == one_rank
