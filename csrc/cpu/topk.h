// Per-row top-k and target rank. Ties are broken by the lower index.
#pragma once

#include <functional>
#include <numeric>

#include "scores.h"

namespace fastsess {

// Splits the scores into (batch chunk, catalog partition) tasks, balanced across threads.
struct ScanPlan {
  const Scores& scores;
  const std::vector<Range> chunks;
  Index partition_count;

  explicit ScanPlan(const Scores& scores) : scores(scores), chunks(scores.chunks(264)) {
    const Index count = chunks.size(),
                threads = choose_partition_count(scores.tiles(), scores.x.rows() * scores.items.size());
    partition_count = count >= 8 * threads ? 1 : threads / std::gcd(count, threads);
  }

  // Calls task(chunk, partition, tile range, item packing workspace, slot).
  template <class Task>
  void run(Task task) const {
    if (chunks.empty()) return;
    parallel(chunks.size() * partition_count, [&](Index task_index) {
      const ScoreChunk chunk(scores, chunks[task_index / partition_count]);
      const Index partition = task_index % partition_count;
      Buffer packed, slot;
      task(chunk, partition, partition_range(scores.tiles(), partition, partition_count),
           packed.reserve(scores.width() * kTile), slot.reserve(chunk.slot_size()));
    });
  }
};

// Packs a score and an item into one sort key: NaN highest, then by score, then lower index first.
struct Candidate {
  static uint64_t key(float score, Index item) {
    uint32_t raw;
    score += 0.0f;  // -0 ties with 0
    std::memcpy(&raw, &score, 4);
    const uint32_t order = score != score ? ~0u : raw >> 31 ? ~raw : raw | 1u << 31;
    return uint64_t(order) << 32 | ~uint32_t(item);
  }
  static Index item(uint64_t key) { return ~uint32_t(key); }
  static float score(uint64_t key) {
    const uint32_t order = key >> 32, raw = order >> 31 ? order ^ 1u << 31 : ~order;
    float score;
    std::memcpy(&score, &raw, 4);
    return score;
  }
};

// Streaming top-k. Key 0 marks an empty slot and decodes to NaN, so `score <= threshold` is false until k keys are
// held.
class TopKBuffer {
 public:
  float threshold = Candidate::score(0);

  explicit TopKBuffer(Index k) : k_(k), keys_(k <= kMaxSortedK ? k : 0) {}

  void insert(uint64_t key) {
    if (k_ > kMaxSortedK) {
      keys_.push_back(key);
      if (Index(keys_.size()) == 2 * k_) threshold = Candidate::score(get_top_keys()[k_ - 1]);
      return;
    }
    for (uint64_t& stored_key : keys_) {  // branchless insertion sort
      const uint64_t lower = std::min(stored_key, key);
      stored_key ^= key ^ lower;
      key = lower;
    }
    threshold = Candidate::score(keys_.back());
  }

  // Returns k keys, the smallest last.
  const uint64_t* get_top_keys() {
    if (Index(keys_.size()) > k_)
      std::nth_element(keys_.begin(), keys_.begin() + k_ - 1, keys_.end(), std::greater<>());
    keys_.resize(k_);
    return keys_.data();
  }

 private:
  static constexpr Index kMaxSortedK = 48;  // up to this k, insertion sort is faster than periodic nth_element
  Index k_;
  std::vector<uint64_t> keys_;
};

inline void topk_forward(const Scores& scores, Output top_scores, Array<Index> indices) {
  const Index k = top_scores.row_size();
  if (k == 0) return;
  const ScanPlan plan(scores);
  std::vector<uint64_t> partition_keys(top_scores.size() * plan.partition_count);
  plan.run([&](const ScoreChunk& chunk, Index partition, Range tiles, float* packed, float* slot) {
    std::vector<TopKBuffer> buffers(chunk.rows.size(), TopKBuffer(k));
    for (Index t = tiles.begin; t < tiles.end; ++t) {
      const Range items = scores.tile(t);
      const float* tile_row = chunk.score_tile(t, packed, slot);
      for (TopKBuffer& row : buffers) {
        uint64_t below_threshold_mask = 0;
        for (Index i = 0; i < kTile; i += kLanes)
          below_threshold_mask |= uint64_t(to_bitmask(load(tile_row + i) <= row.threshold)) << i;
        for (uint64_t candidate_mask = ~below_threshold_mask & ~0ull >> (kTile - items.size()); candidate_mask;
             candidate_mask &= candidate_mask - 1) {
          const int column = __builtin_ctzll(candidate_mask);
          if (!(tile_row[column] <= row.threshold)) row.insert(Candidate::key(tile_row[column], items.begin + column));
        }
        tile_row += kTile;
      }
    }
    for (Index row = 0; row < chunk.rows.size(); ++row)
      std::copy_n(buffers[row].get_top_keys(), k,
                  &partition_keys[((chunk.rows.begin + row) * plan.partition_count + partition) * k]);
  });
  parallel_rows(top_scores.rows(), 16 * partition_keys.size(), [&](Index row) {
    uint64_t* keys = &partition_keys[row * plan.partition_count * k];
    if (plan.partition_count > 1) std::nth_element(keys, keys + k, keys + plan.partition_count * k, std::greater<>());
    std::sort(keys, keys + k, std::greater<>());
    std::transform(keys, keys + k, top_scores.row(row), Candidate::score);
    std::transform(keys, keys + k, indices.row(row), Candidate::item);
  });
}

inline void rank_forward(const Scores& scores, Indices targets, Array<Index> ranks) {
  const ScanPlan plan(scores);
  std::vector<Index> higher_counts(ranks.rows() * plan.partition_count);  // -1 after a NaN
  plan.run([&](const ScoreChunk& chunk, Index partition, Range tiles, float* packed, float* slot) {
    const Index rows = chunk.rows.size(), *target = targets.data + chunk.rows.begin;
    const std::vector<float> target_scores = chunk.score_targets(target, packed, slot);
    std::vector<Ints> counts(rows), invalid(rows);
    for (Index t = tiles.begin; t < tiles.end; ++t) {
      const float* tile_row = chunk.score_tile(t, packed, slot);
      for (Index row = 0; row < rows; ++row, tile_row += kTile) {
        const Index column = target[row] - t * kTile;
        Ints count = counts[row], nan = invalid[row];
        for (Index i = 0; i < kTile; i += kLanes) {
          const Vec score = load(tile_row + i);
          count = score > target_scores[row] ? count + 1 : count;
          nan = score != score ? Ints{} - 1 : nan;
          if (to_bitmask(score == target_scores[row]))
            count -=
                (score == target_scores[row]) & (get_lane_indices() < int(std::clamp(column - i, Index{0}, kTile)));
        }
        counts[row] = count, invalid[row] = nan;
      }
    }
    for (Index row = 0; row < rows; ++row) {
      Index count = 0;
      for (int lane = 0; lane < kLanes; ++lane) count += counts[row][lane];
      higher_counts[(chunk.rows.begin + row) * plan.partition_count + partition] =
          to_bitmask(invalid[row]) ? -1 : count;
    }
  });
  for (Index row = 0; row < ranks.rows(); ++row) {
    const Index *first = &higher_counts[row * plan.partition_count], *last = first + plan.partition_count;
    ranks[row] = std::count(first, last, -1) ? 0 : std::accumulate(first, last, Index{1});
  }
}

}  // namespace fastsess
