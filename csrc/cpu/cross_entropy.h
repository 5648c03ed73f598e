// Softmax cross-entropy and its gradients in three GEMMs: scores, gradient of the stack, gradient of the items.
//
// The catalog is partitioned across threads. Pass 1 caches the exponentials of a chunk's tiles and sums them;
// pass 2 converts them to gradients. Tiles beyond the cache capacity are recomputed.
#pragma once

#include "scores.h"

namespace fastsess {

class SoftmaxChunk {
 public:
  static constexpr Index kMaxCachedFloats = 16 << 20;  // 64 MB

  // A taller stack packs the items less often; a shorter one is preferred if it lets every tile be cached.
  static Index choose_height(const Scores& scores) {
    const Index cacheable_height = kMaxCachedFloats / std::max<Index>(1, scores.items.rows()) * 7 / 8;
    return cacheable_height >= 72 ? std::min<Index>(cacheable_height, 264) : 264;
  }

  SoftmaxChunk(const ScoreChunk& chunk, const Index* targets, const float* row_weights, bool cache_tiles,
               Buffer& buffer)
      : chunk_(chunk),
        scores_(chunk.scores),
        rows_(chunk.rows.size()),
        targets_(targets),
        row_weights_(row_weights),
        partition_count_(choose_partition_count(scores_.tiles(), chunk.height * scores_.items.size() / 8)),
        record_size_(chunk.slot_size() + pad_to_lanes(rows_)),
        cached_tile_count_(cache_tiles ? std::min(ceil_div(scores_.tiles(), partition_count_),
                                                  kMaxCachedFloats / partition_count_ / record_size_)
                                       : 0),
        records_(buffer.reserve(partition_count_ * (cached_tile_count_ + 1) * record_size_)),
        partition_maxima_(partition_count_ * rows_, kLowest),
        partition_sums_(partition_count_ * rows_),
        row_maxima_(rows_, kLowest),
        sums_(rows_),
        target_logits_(rows_) {}

  void forward(float* losses) {
    parallel(partition_count_, [&](Index partition) { sum_exponentials(partition); });
    for (Index row = 0; row < rows_; ++row) {
      for (Index i = row; i < partition_count_ * rows_; i += rows_)
        row_maxima_[row] = std::max(row_maxima_[row], partition_maxima_[i]);
      for (Index i = row; i < partition_count_ * rows_; i += rows_)
        sums_[row] += partition_sums_[i] * std::exp(double(partition_maxima_[i]) - row_maxima_[row]);
      losses[row] =
          row_weights_[row] == 0 ? 0 : std::log(sums_[row]) + (double(row_maxima_[row]) - target_logits_[row]);
    }
  }

  // `ditems` is absent if the items need no gradient.
  void backward(Output dx, Output ditems, Output dkeys, Output dvalues, Output dpairs) {
    const Index width = scores_.width(), height = chunk_.height, size = height * pad_to_lanes(width);
    Buffer stack_transposed, dstacks(partition_count_ * size);
    if (ditems) {
      stack_transposed.reserve(width * pad_to_lanes(height));
      pack_transposed(stack_transposed, pad_to_lanes(height), height, width,
                      [&](Index i) { return chunk_.stack + i * width; });
    }
    parallel(partition_count_, [&](Index partition) {
      accumulate_gradients(partition, stack_transposed, dstacks + partition * size, ditems, dpairs);
    });
    for (Index partition = 1; partition < partition_count_; ++partition)
      add_scaled(dstacks, dstacks + partition * size, 1, size);
    chunk_.unstack(dstacks, pad_to_lanes(width), dx, dkeys, dvalues);
  }

 private:
  const ScoreChunk& chunk_;
  const Scores& scores_;
  const Index rows_;
  const Index* targets_;
  const float* row_weights_;
  const Index partition_count_;
  const Index record_size_;        // a slot, then the per-row maximum subtracted before exp
  const Index cached_tile_count_;  // records per partition; all later tiles reuse one extra record
  float* records_;
  std::vector<float> partition_maxima_, partition_sums_, row_maxima_;
  std::vector<double> sums_;
  std::vector<float> target_logits_;

  float* get_record(Index partition, Index tile_index) const {
    return records_ + (partition * (cached_tile_count_ + 1) + std::min(tile_index, cached_tile_count_)) * record_size_;
  }
  PrefetchRange get_record_prefetch(Index partition, Index tile_index) const {
    return {get_record(partition, tile_index), tile_index < cached_tile_count_ ? record_size_ : 0};
  }

  static Vec exponentiate(float* tile_row, float max_logit) {
    Vec total{};
    for (Index i = 0; i < kTile; i += kLanes) {
      const Vec weight = exp(load(tile_row + i) - max_logit);
      store(tile_row + i, weight);
      total += weight;
    }
    return total;
  }

  // The column of a row's target in a tile, or a negative number.
  Index get_target_column(Index row, Range items) const {
    return targets_ && targets_[row] < items.end ? targets_[row] - items.begin : -1;
  }

  void sum_exponentials(Index partition) {
    const Range tiles = partition_range(scores_.tiles(), partition, partition_count_);
    Buffer packed, sums(rows_ * kLanes);
    packed.reserve(scores_.width() * kTile);
    std::vector<float> running_max(rows_, kLowest);
    for (Index t = tiles.begin; t < tiles.end; ++t) {
      float* slot = get_record(partition, t - tiles.begin);
      float* tile = chunk_.score_tile(t, packed, slot, get_record_prefetch(partition, t - tiles.begin + 1));
      const Range items = scores_.tile(t);
      for (Index row = 0; row < rows_; ++row) {
        float *tile_row = tile + row * kTile, *total = sums + row * kLanes;
        if (const Index column = get_target_column(row, items); column >= 0) target_logits_[row] = tile_row[column];
        Vec lane_max = splat(running_max[row]);
        for (Index i = 0; i < kTile; i += kLanes) lane_max = maximum(load(tile_row + i), lane_max);
        if (to_bitmask(lane_max > running_max[row])) {
          const float max_logit = reduce_max(lane_max);
          store(total, load(total) * exp(splat(running_max[row] - max_logit)));
          running_max[row] = max_logit;
        }
        store(total, load(total) + exponentiate(tile_row, running_max[row]));
      }
      std::copy_n(running_max.data(), rows_, slot + chunk_.slot_size());
    }
    std::copy_n(running_max.data(), rows_, partition_maxima_.data() + partition * rows_);
    for (Index row = 0; row < rows_; ++row)
      partition_sums_[partition * rows_ + row] = reduce_sum(load(sums + row * kLanes));
  }

  void accumulate_gradients(Index partition, const float* stack_transposed, float* dstack, Output ditems,
                            Output dpairs) const {
    const Index width = scores_.width(), stride = pad_to_lanes(width), height = chunk_.height;
    const Range tiles = partition_range(scores_.tiles(), partition, partition_count_);
    Buffer packed, gradient, softmax_scales(pad_to_lanes(rows_)), factors(pad_to_lanes(rows_));
    packed.reserve(stride * kTile);
    float* dscores = chunk_.get_score_tile(gradient.reserve(chunk_.slot_size()));
    for (Index row = 0; row < rows_; ++row) softmax_scales[row] = row_weights_[row] / sums_[row];

    for (Index t = tiles.begin; t < tiles.end; ++t) {
      const Range items = scores_.tile(t);
      float* slot = get_record(partition, t - tiles.begin);
      float *tile = chunk_.get_score_tile(slot), *tile_maxima = slot + chunk_.slot_size();
      if (t - tiles.begin >= cached_tile_count_) {
        chunk_.score_tile(t, packed, slot);
        for (Index row = 0; row < rows_; ++row) exponentiate(tile + row * kTile, tile_maxima[row] = row_maxima_[row]);
      }
      for_lanes(rows_, [&](Index row, auto lanes) {
        store(factors + row,
              exp(lanes.load(tile_maxima + row) - lanes.load(row_maxima_.data() + row)) * load(softmax_scales + row));
      });
      for (Index row = 0; row < rows_; ++row) {
        copy_scaled(dscores + row * kTile, tile + row * kTile, factors[row], kTile);
        if (const Index column = get_target_column(row, items); column >= 0)
          dscores[row * kTile + column] -= row_weights_[row];
      }
      chunk_.for_each_pair(items,
                           [&](const auto& p) { dpairs[p.entry] = dscores[p.row * kTile + p.item - items.begin]; });
      chunk_.backprop_to_products(slot, gradient);

      const PrefetchRange next_items = scores_.get_item_prefetch(t + 1),
                          next_record = get_record_prefetch(partition, t - tiles.begin + 1);
      const PrefetchRange dtile = ditems ? PrefetchRange{ditems.row(items.begin), items.size() * width} : next_record;
      for (Index j = 0; j < items.size(); ++j)
        copy_padded(packed + j * stride, scores_.items.row(items.begin + j), width);
      gemm({height,
            stride,
            items.size(),
            gradient,
            kTile,
            1,
            packed,
            stride,
            dstack,
            stride,
            true,
            {dtile, next_items}});
      if (!ditems) continue;
      gemm({width,
            kTile,
            height,
            stack_transposed,
            pad_to_lanes(height),
            1,
            gradient,
            kTile,
            packed,
            kTile,
            false,
            {next_record}});
      unpack_transposed(ditems.row(items.begin), items.size(), width, packed, kTile, chunk_.rows.begin > 0);
    }
  }
};

inline void cross_entropy_forward(const Scores& scores, Indices targets, Floats row_weights, bool needs_query_grad,
                                  bool needs_item_grad, Output losses, Output dx, Output ditems, Output dkeys,
                                  Output dvalues, Output dpairs) {
  static thread_local Buffer records;  // reused: page faults on a new buffer cost as much as a GEMM
  if (scores.x.rows() == 0) std::fill_n(ditems.data, ditems.size(), 0.0f);
  for (const Range rows : scores.chunks(SoftmaxChunk::choose_height(scores))) {
    const ScoreChunk chunk(scores, rows);
    SoftmaxChunk softmax(chunk, targets ? targets.data + rows.begin : nullptr, row_weights.row(rows.begin),
                         needs_query_grad, records);
    softmax.forward(losses.data + rows.begin);
    if (needs_query_grad) softmax.backward(dx, needs_item_grad ? ditems : Output{}, dkeys, dvalues, dpairs);
  }
}

}  // namespace fastsess
