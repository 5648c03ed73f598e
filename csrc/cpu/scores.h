// Tiles of the batch × catalog scores, for cross-entropy, top-k and rank. Vectorized across items.
//
// A chunk of the batch forms a stack: a matrix that is multiplied by each item tile in one GEMM. Without target
// attention the stack is x. With it, each session contributes x, then its values, then its keys. Softmax sums to 1 and
// is shift-invariant, so a short session's first key is folded into the others: x + value_0, then value_t − value_0
// and key_t − key_0 for t ≥ 1. Long sessions are not folded, since the rounding error outweighs the saving.
#pragma once

#include "dense.h"

namespace fastsess {

constexpr Index kTile = 64;  // items

struct Scores {
  Floats x, items, keys, values, pair_values;
  Indices key_offsets;
  Floats key_counts;
  Indices pair_offsets, pair_items;
  Floats item_offset;

  Index width() const { return items.row_size(); }
  Index tiles() const { return ceil_div(items.rows(), kTile); }
  Range tile(Index t) const { return {std::min(t * kTile, items.rows()), std::min((t + 1) * kTile, items.rows())}; }
  PrefetchRange get_item_prefetch(Index t) const { return {items.row(tile(t).begin), tile(t).size() * width()}; }
  Range get_key_range(Index row) const { return keys ? Range{key_offsets[row], key_offsets[row + 1]} : Range{0, 0}; }
  bool folds_first_key(Index row) const { return get_key_range(row).size() > 0 && get_key_range(row).size() <= 8; }
  Range get_stacked_keys(Index row) const {
    return {get_key_range(row).begin + folds_first_key(row), get_key_range(row).end};
  }
  Index stack_height(Index row) const { return 1 + 2 * get_stacked_keys(row).size(); }

  // Splits the batch into stacks of about equal height, near `height` unless one session exceeds it.
  std::vector<Range> chunks(Index height) const {
    Index total = 0;
    for (Index row = 0; row < x.rows(); ++row) total += stack_height(row);
    const Index chunk_height = ceil_div(ceil_div(total, std::max<Index>(1, ceil_div(total, height))), 6) * 6;
    std::vector<Range> chunks;
    for (Index row = 0, current_height = chunk_height; row < x.rows(); ++row) {
      if (current_height >= chunk_height) chunks.push_back({row, row}), current_height = 0;
      chunks.back().end = row + 1;
      current_height += stack_height(row);
    }
    return chunks;
  }
};

class ScoreChunk {
 public:
  struct Pair {
    Index item, row, entry;
  };

  const Scores& scores;
  const Range rows;
  Index height;        // of the stack
  const float* stack;  // [height, width]

  ScoreChunk(const Scores& scores, Range rows) : scores(scores), rows(rows) {
    height = rows.size();
    stack = scores.x.row(rows.begin);
    if (scores.keys) stack_sessions();
    if (!scores.pair_items) return;
    for (Index row = 0; row < rows.size(); ++row)
      for (Index e = scores.pair_offsets[rows.begin + row]; e < scores.pair_offsets[rows.begin + row + 1]; ++e)
        pairs_.push_back({scores.pair_items[e], row, e});
    std::stable_sort(pairs_.begin(), pairs_.end(), [](const Pair& a, const Pair& b) { return a.item < b.item; });
  }

  // A slot holds one tile: the stack's products [height, kTile] and, if they differ, the scores [rows, kTile].
  Index slot_size() const { return (height + (scores.keys ? rows.size() : 0)) * kTile; }
  float* get_score_tile(float* slot) const { return scores.keys ? slot + height * kTile : slot; }

  template <class Body>
  void for_each_pair(Range items, Body body) const {
    auto pair = std::partition_point(pairs_.begin(), pairs_.end(), [&](const Pair& p) { return p.item < items.begin; });
    for (; pair != pairs_.end() && pair->item < items.end; ++pair) body(*pair);
  }

  // Scores tile t into `slot`; columns past the catalog get -inf. `packed` is a [width, kTile] workspace.
  float* score_tile(Index t, float* packed, float* slot, PrefetchRange next_slot = {}) const {
    const Range items = scores.tile(t);
    const auto get_item = [&](Index column) { return items.begin + column; };
    float* tile = score_items(items.size(), get_item, packed, slot, scores.get_item_prefetch(t + 1), next_slot);
    for_each_pair(items,
                  [&](const Pair& p) { tile[p.row * kTile + p.item - items.begin] += scores.pair_values[p.entry]; });
    return tile;
  }

  // Each row's score of its own target, by the same arithmetic as in its tile.
  std::vector<float> score_targets(const Index* targets, float* packed, float* slot) const {
    std::vector<float> target_scores(rows.size());
    for (Index first = 0; first < rows.size(); first += kTile) {
      const Index count = std::min(kTile, rows.size() - first);
      const float* tile = score_items(count, [&](Index column) { return targets[first + column]; }, packed, slot);
      for (Index column = 0; column < count; ++column)
        target_scores[first + column] = tile[(first + column) * kTile + column];
    }
    for (const Pair& p : pairs_)
      if (p.item == targets[p.row]) target_scores[p.row] += scores.pair_values[p.entry];
    return target_scores;
  }

  // The gradient of the stack's products from that of the scores. Both lie in `gradient`, laid out as a slot.
  void backprop_to_products(const float* slot, float* gradient) const {
    if (!scores.keys) return;
    const float* dscores = get_score_tile(gradient);
    for (Index row = 0; row < rows.size(); ++row)
      for (Index stack_row = stack_offsets_[row]; stack_row < stack_offsets_[row + 1]; ++stack_row)
        for (Index i = 0; i < kTile; i += kLanes)
          store(gradient + stack_row * kTile + i, load(slot + stack_row * kTile + i) * load(dscores + row * kTile + i));
  }

  // Writes the gradients of x, keys and values from that of the stack [height, stride].
  void unstack(const float* dstack, Index stride, Output dx, Output dkeys, Output dvalues) const {
    const Index width = scores.width();
    for (Index row = rows.begin; row < rows.end; ++row) {
      const Range keys = scores.get_stacked_keys(row);
      std::copy_n(dstack, width, dx.row(row));
      if (scores.folds_first_key(row)) {
        std::copy_n(dstack, width, dvalues.row(keys.begin - 1));
        std::fill_n(dkeys.row(keys.begin - 1), width, 0.0f);
      }
      const float* stack_row = dstack + stride;
      for (const Output& dsource : {dvalues, dkeys}) {
        for (Index t = keys.begin; t < keys.end; ++t, stack_row += stride) {
          std::copy_n(stack_row, width, dsource.row(t));
          if (scores.folds_first_key(row)) add_scaled(dsource.row(keys.begin - 1), stack_row, -1, width);
        }
      }
      dstack += scores.stack_height(row) * stride;
    }
  }

 private:
  std::vector<Pair> pairs_;           // sorted by item
  std::vector<Index> stack_offsets_;  // [rows + 1] where each session starts in the stack
  std::vector<float> biases_;         // [height] log(count_t / count_0) on the rows of keys
  Buffer stacked_;

  void stack_sessions() {
    const Index width = scores.width();
    stack_offsets_.assign(1, 0);
    for (Index row = rows.begin; row < rows.end; ++row)
      stack_offsets_.push_back(stack_offsets_.back() + scores.stack_height(row));
    height = stack_offsets_.back();
    biases_.resize(height);
    stack = stacked_.reserve(height * width);
    for (Index row = rows.begin; row < rows.end; ++row) {
      const Range keys = scores.get_stacked_keys(row);
      const Index first = scores.get_key_range(row).begin;
      Index stack_row = stack_offsets_[row - rows.begin];
      const auto append_row = [&](const float* source, Floats folded, float sign) {
        std::copy_n(source, width, stacked_ + stack_row * width);
        if (scores.folds_first_key(row)) add_scaled(stacked_ + stack_row * width, folded.row(first), sign, width);
        ++stack_row;
      };
      append_row(scores.x.row(row), scores.values, 1);
      for (Index t = keys.begin; t < keys.end; ++t) append_row(scores.values.row(t), scores.values, -1);
      for (Index t = keys.begin; t < keys.end; ++t) {
        if (scores.key_counts) biases_[stack_row] = std::log(scores.key_counts[t] / scores.key_counts[first]);
        append_row(scores.keys.row(t), scores.keys, -1);
      }
    }
  }

  template <class GetItem>
  float* score_items(Index count, GetItem get_item, float* packed, float* slot, PrefetchRange a = {},
                     PrefetchRange b = {}) const {
    const Index width = scores.width();
    if (count < kTile) std::fill_n(packed, width * kTile, 0.0f);
    pack_transposed(packed, kTile, count, width, [&](Index column) { return scores.items.row(get_item(column)); });
    gemm({height, kTile, width, stack, width, 1, packed, kTile, slot, kTile, false, {a, b}});
    if (scores.keys) attend(slot);
    float* tile = get_score_tile(slot);
    if (scores.item_offset || count < kTile) {
      float offsets[kTile];
      for (Index column = 0; column < kTile; ++column)
        offsets[column] = column >= count ? -kInfinity : scores.item_offset ? scores.item_offset[get_item(column)] : 0;
      for (Index row = 0; row < rows.size(); ++row) add_scaled(tile + row * kTile, offsets, 1, kTile);
    }
    return tile;
  }

  // Reduces the products to scores, and overwrites each product with the score's derivative with respect to it.
  __attribute__((noinline)) void attend(float* slot) const {
    constexpr int kGroup = 4;            // vectors at a time, to overlap the latency of exp
    constexpr Index kSumBlockSize = 16;  // blocked summation limits rounding error
    const auto for_each_vector = [](auto body) {
#pragma GCC unroll 4
      for (int v = 0; v < kGroup; ++v) body(v, v * kLanes);
    };
    for (Index row = 0; row < rows.size(); ++row) {
      const Index n = scores.get_stacked_keys(rows.begin + row).size();
      const bool folded = scores.folds_first_key(rows.begin + row);  // adds an implicit key with logit 0 and value 0
      const float* bias = biases_.data() + stack_offsets_[row] + 1 + n;
      for (Index i = 0; i < kTile; i += kGroup * kLanes) {
        float *base = slot + stack_offsets_[row] * kTile + i, *value = base + kTile, *key = value + n * kTile;
        Vec max_logit[kGroup], total[kGroup] = {}, attended[kGroup] = {};
        for_each_vector([&](int v, Index) { max_logit[v] = splat(folded ? 0 : kLowest); });
        for (Index t = 0; t < n; ++t)
          for_each_vector([&](int v, Index lane_offset) {
            max_logit[v] = maximum(max_logit[v], load(key + t * kTile + lane_offset) + bias[t]);
          });
        if (folded && n) for_each_vector([&](int v, Index) { total[v] = exp(-max_logit[v]); });
        for (Index start = 0; start < n; start += kSumBlockSize) {
          Vec block_total[kGroup] = {}, block_attended[kGroup] = {};
          for (Index t = start; t < std::min(n, start + kSumBlockSize); ++t)
            for_each_vector([&](int v, Index lane_offset) {
              const Vec weight = exp(load(key + t * kTile + lane_offset) + bias[t] - max_logit[v]);
              store(key + t * kTile + lane_offset, weight);
              block_total[v] += weight;
              block_attended[v] += weight * load(value + t * kTile + lane_offset);
            });
          for_each_vector([&](int v, Index) { total[v] += block_total[v], attended[v] += block_attended[v]; });
        }
        if (n) for_each_vector([&](int v, Index) { attended[v] *= total[v] = 1.0f / total[v]; });
        for_each_vector([&](int v, Index lane_offset) {
          store(get_score_tile(slot) + row * kTile + i + lane_offset, load(base + lane_offset) + attended[v]);
          store(base + lane_offset, splat(1));
        });
        for (Index t = 0; t < n; ++t)
          for_each_vector([&](int v, Index lane_offset) {
            const Vec weight = load(key + t * kTile + lane_offset) * total[v];
            store(key + t * kTile + lane_offset, weight * (load(value + t * kTile + lane_offset) - attended[v]));
            store(value + t * kTile + lane_offset, weight);
          });
      }
    }
  }
};

}  // namespace fastsess
