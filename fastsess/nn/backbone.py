"""The interface of a session encoder, on which AttrGAU, the scoring head and the training loop depend."""

from collections.abc import Callable

from torch import Tensor, nn

from fastsess.batching.batch import Batch, TrainingBatch
from fastsess.data.prefixes import Prefixes
from fastsess.ops import TargetAttention

# k -> [items, k] each item's most frequently co-occurring items in the training sessions, padded with -1
Cooccurrence = Callable[[int], Tensor]


class Backbone(nn.Module):
    """The base class of session encoders. A subclass implements `readout`; every other hook is optional.

    The constructor receives the width D. A batch has B sessions, T clicks and N nodes. A session's output must not
    depend on the other sessions of its batch.

    Example:
        >>> class MeanPool(models.Backbone):
        ...     def readout(self, states, batch):
        ...         return batch.mean(batch.at_clicks(states))
        >>> MeanPool().readout(torch.tensor([[1.0], [4.0]]), models.Batch.from_lists([[7, 7, 9]]))
        tensor([[2.]])
    """

    # Whether the input dropout takes `Dropout`'s cheaper `sliding_masks`. They change the result of a seed.
    sliding_dropout_masks = False

    def convolve_items(self, embeddings: Tensor) -> Tensor:
        """Transform the whole item table before any lookup, as in DHCN. The default is the identity.

        This runs once per training step, and makes the table's update dense.

        Args:
            embeddings: [items, D] the item table.

        Returns:
            [items, D]
        """
        return embeddings

    def project(self, embeddings: Tensor) -> Tensor:
        """Transform item embeddings row by row, for use as inputs and as candidates. The default is the identity.

        Args:
            embeddings: [n, D] any rows of the item table.

        Returns:
            [n, D]. With a nonzero `scale` setting, the encoder then normalizes each row.
        """
        return embeddings

    def project_candidates(self, vectors: Tensor) -> Tensor:
        """Transform item vectors row by row, for use as candidates only. The default is the identity.

        Args:
            vectors: [n, D] from `project`.

        Returns:
            [n, D]. With a nonzero `scale` setting, the encoder then normalizes each row.
        """
        return vectors

    def graph_step(self, x: Tensor, batch: Batch) -> Tensor:
        """Compute node states. AttrGAU calls this once per channel. The default is the identity.

        Args:
            x: [N, D] each node's item vector, after dropout.
            batch: The sessions.

        Returns:
            [N, D] node states.
        """
        return x

    def readout(self, states: Tensor, batch: Batch) -> Tensor:
        """Reduce node states to one vector per session. AttrGAU may call this up to three times per step.

        Args:
            states: [N, D] from `graph_step`; under AttrGAU, of one channel or summed over both.
            batch: The sessions.

        Returns:
            [B, D] session vectors, whose dot products with the candidates are the scores.

        Raises:
            NotImplementedError: The subclass does not override this method.
        """
        raise NotImplementedError(f"{type(self).__name__} must implement readout(states, batch)")

    def target_attention(self, states: Tensor, batch: Batch) -> TargetAttention | None:
        """Return an additional score term in which each candidate attends to the session, as in TAGNN.

        Args:
            states: [N, D] node states.
            batch: The sessions.

        Returns:
            The keys, values and offsets of that attention, or None (the default).
        """
        return None

    def side_loss(self, sessions: Tensor, embeddings: Tensor, training_batch: TrainingBatch) -> Tensor | None:
        """Return an auxiliary loss, which is added to the cross-entropy.

        Args:
            sessions: [B, D] from `readout`.
            embeddings: [items, D] the item table. A gradient through it makes the table's update dense.
            training_batch: The batch and the training progress. Its `drop_padding` removes padding sessions.

        Returns:
            A weighted scalar, or None (the default).
        """
        return None

    def compute_state_loss(self, states: Tensor, training_batch: TrainingBatch) -> Tensor | None:
        """Return an auxiliary loss on the node states, which is added to the cross-entropy.

        Args:
            states: [N, D] the input of `readout`.
            training_batch: The batch. Its sessions from index `session_count` on are padding.

        Returns:
            A weighted scalar, or None (the default).
        """
        return None

    def set_training_prefixes(self, prefixes: Prefixes) -> None:
        """Update buffers that derive from the training data. Runs before `start_epoch`.

        Args:
            prefixes: The training examples, in item indices. Sessions that are held out for validation are excluded.
        """

    def start_epoch(self, embeddings: Tensor, cooccurrence: Cooccurrence) -> None:
        """Update state that derives from the table or the training sessions. Runs before each epoch, without autograd.

        Keep that state in buffers: a run that resumes within an epoch does not call this again.

        Args:
            embeddings: [items, D] the item table.
            cooccurrence: Maps k to [items, k], each item's most frequently co-occurring items, padded with -1.
        """

    def get_epoch_metrics(self, embeddings: Tensor) -> dict[str, float]:
        """Return metrics to add to the training history. Runs after each epoch, without autograd.

        Args:
            embeddings: [items, D] the item table.

        Returns:
            Values by name. The default is empty.
        """
        return {}
