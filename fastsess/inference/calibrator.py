"""The second stage of scoring: the linear calibration and the ranker, over NumPy arrays."""

from fastsess.batching.host import SessionGraphs
from fastsess.data.click_counts import ClickCounts, Floats
from fastsess.inference.calibration import CalibrationFeatures, compute_features
from fastsess.inference.ranker import apply_perceptron, map_chunks
from fastsess.inference.ranker_features import RankerFeatureExtractor


class Calibrator:
    """Threads may share it. A ranker that was never fitted has zero weights, and costs nothing."""

    def __init__(
        self, counts: ClickCounts, vectors: Floats, item_offset: Floats, weights: Floats, ranker: Floats | None
    ) -> None:
        self.counts, self.vectors, self.weights, self.ranker = counts, vectors, weights, ranker
        has_ranker = ranker is not None and ranker.any()
        self._extractor = RankerFeatureExtractor(counts, vectors, item_offset) if has_ranker else None

    def compute_pairs(
        self, graphs: SessionGraphs, x: Floats, repeat_logits: Floats
    ) -> tuple[CalibrationFeatures, Floats]:
        """Return the entries of the prefixes and their score offsets [P], for `x` [B, D] and `repeat_logits` [N]."""
        features = compute_features(self.counts, self.vectors, graphs, x, repeat_logits)
        values, extractor = features.compute_values(self.weights), self._extractor
        if extractor is None:
            return features, values

        def compute_residuals(start: int, stop: int) -> Floats:
            return apply_perceptron(extractor.compute_features(features, values, start, stop), self.ranker)

        return features, values + map_chunks(compute_residuals, len(x))
