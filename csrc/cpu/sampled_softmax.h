// Cross-entropy over sampled candidates, with its gradients.
//
// The candidates whose log weight exceeds kUnsampledLogWeight are the columns of three GEMMs. A row's session items and
// its target are scored by dot products instead. Rows are partitioned across threads, and taken in blocks whose
// exponentials stay in the L2 cache between the GEMMs.
#pragma once

#include "dense.h"

namespace fastsess {

constexpr float kUnsampledLogWeight = -30;  // UNSAMPLED_LOG_WEIGHT of ops/sampled_softmax.py

class SampledSoftmax {
 public:
  struct Arguments {
    Floats x, candidates, pair_values;
    Indices offsets, items, targets;
    Floats log_weights;
    float scale;
    Output losses, dx, dcandidates, dpairs;
  };

  SampledSoftmax(const Arguments& arguments, Buffer& buffer)
      : a_(arguments),
        width_(a_.x.row_size()),
        stride_(pad_to_lanes(width_)),
        columns_(a_.candidates.rows(), -1),
        target_gradients_(a_.x.rows()) {
    for (Index candidate = 0; candidate < a_.candidates.rows(); ++candidate) {
      if (a_.log_weights[candidate] <= kUnsampledLogWeight) continue;
      columns_[candidate] = sampled_.size();
      sampled_.push_back(candidate);
      column_weights_.push_back(a_.log_weights[candidate]);
    }
    tile_count_ = std::max<Index>(1, ceil_div(sampled_.size(), kColumns));
    column_weights_.resize(tile_count_ * kColumns, -kInfinity);
    partition_count_ = choose_partition_count(ceil_div(a_.x.rows(), kRows / 4), a_.x.rows() * get_matrix_size() / 8);
    workspace_size_ = get_matrix_size() + tile_count_ * kColumns * kRows;
    packed_ = buffer.reserve(2 * get_matrix_size() + partition_count_ * workspace_size_);
    transposed_ = packed_ + get_matrix_size();
  }

  void run() {
    parallel_rows(tile_count_, 4 * get_matrix_size(), [&](Index tile) { pack_tile(tile); });
    parallel(partition_count_, [&](Index partition) {
      const Range rows = partition_range(a_.x.rows(), partition, partition_count_);
      // Equal blocks, of a multiple of the microkernel's height.
      const Index height = ceil_div(rows.size(), ceil_div(rows.size(), kRows) * detail::kTileRows) * detail::kTileRows;
      for (Index first = rows.begin; first < rows.end; first += height)
        process_block({first, std::min(first + height, rows.end)}, get_workspace(partition), first > rows.begin);
    });
    const Index partition_count = choose_partition_count(tile_count_, 4 * a_.candidates.size());
    parallel(partition_count, [&](Index partition) {
      write_candidate_gradients(partition_range(tile_count_, partition, partition_count));
    });
  }

 private:
  static constexpr Index kRows = 96, kColumns = 96;  // no power of two, whose stride would collide in the L1 cache

  const Arguments a_;
  const Index width_, stride_;
  std::vector<Index> columns_, sampled_;  // candidate -> column or -1, and column -> candidate
  std::vector<float> column_weights_, target_gradients_;
  Index tile_count_, partition_count_, workspace_size_;
  float *packed_, *transposed_;  // the sampled candidates: [tiles, kColumns, stride] and [tiles, stride, kColumns]

  Index get_matrix_size() const { return tile_count_ * kColumns * stride_; }
  Index get_tile_size(Index tile) const { return std::min<Index>(kColumns, sampled_.size() - tile * kColumns); }
  // A partition's gradient of `transposed_`, then its block's exponentials [tiles, kRows, kColumns].
  float* get_workspace(Index partition) const { return transposed_ + get_matrix_size() + partition * workspace_size_; }

  void pack_tile(Index tile) {
    const Index start = tile * kColumns * stride_;
    const auto get_row = [&](Index i) { return a_.candidates.row(sampled_[tile * kColumns + i]); };
    for (Index i = 0; i < get_tile_size(tile); ++i) copy_padded(packed_ + start + i * stride_, get_row(i), width_);
    pack_transposed(transposed_ + start, kColumns, get_tile_size(tile), width_, get_row);
  }

  // Calls body(address, column) for each vector of one row of a block.
  template <class Body>
  void for_each_vector(float* row, Body body) const {
    for (Index tile = 0; tile < tile_count_; ++tile, row += kRows * kColumns)
      for (Index i = 0, size = get_tile_size(tile); i < size; i += kLanes) body(row + i, tile * kColumns + i);
  }

  // Replaces a row's `logits` by their exponentials, and returns the factor that makes those the logits' gradient.
  // Writes the loss and the gradient of the row's own items, whose share of dx goes to `dx`.
  float compute_row(Index row, float* logits, float* dx) {
    const Index target = a_.targets[row];
    const Range entries{a_.offsets[row], a_.offsets[row + 1]};
    if (target < 0) {
      std::fill(&a_.dpairs[entries.begin], &a_.dpairs[entries.end], 0.0f);
      for_each_vector(logits, [](float* address, Index) { store(address, Vec{}); });
      return a_.losses[row] = 0;
    }
    const auto score_own_item = [&](Index candidate) {
      if (const Index column = columns_[candidate]; column >= 0)
        logits[column / kColumns * kRows * kColumns + column % kColumns] = -kInfinity;
      return dot(a_.x.row(row), a_.candidates.row(candidate), width_);
    };
    float target_logit = score_own_item(target), max_logit = kLowest;
    Index target_entry = -1;
    for (Index entry = entries.begin; entry < entries.end; ++entry) {
      a_.dpairs[entry] = score_own_item(a_.items[entry]) + a_.pair_values[entry];
      max_logit = std::max(max_logit, a_.dpairs[entry]);
      if (a_.items[entry] == target) target_logit = a_.dpairs[target_entry = entry];
    }
    const float* weights = column_weights_.data();
    Vec maxima = splat(std::max(max_logit, target_logit)), sums{};
    for_each_vector(logits, [&](float* address, Index column) {
      maxima = maximum(load(address) + load(weights + column), maxima);
    });
    max_logit = reduce_max(maxima);
    for_each_vector(logits, [&, max_logit](float* address, Index column) {
      const Vec exponentials = exp(load(address) + load(weights + column) - max_logit);
      store(address, exponentials), sums += exponentials;
    });
    const float target_exponential = target_entry < 0 ? std::exp(target_logit - max_logit) : 0;
    double total = double(reduce_sum(sums)) + target_exponential;
    for (Index entry = entries.begin; entry < entries.end; ++entry)
      total += a_.dpairs[entry] = std::exp(a_.dpairs[entry] - max_logit);
    a_.losses[row] = a_.scale * (std::log(total) + (double(max_logit) - target_logit));

    const float factor = a_.scale / total;
    for (Index entry = entries.begin; entry < entries.end; ++entry) {
      a_.dpairs[entry] = a_.dpairs[entry] * factor - (entry == target_entry ? a_.scale : 0);
      add_scaled(dx, a_.candidates.row(a_.items[entry]), a_.dpairs[entry], width_);
    }
    target_gradients_[row] = target_entry < 0 ? target_exponential * factor - a_.scale : 0;
    add_scaled(dx, a_.candidates.row(target), target_gradients_[row], width_);
    return factor;
  }

  void process_block(Range rows, float* dtransposed, bool accumulate) {
    const Index height = rows.size(), tile_floats = kColumns * stride_;
    float *block = dtransposed + get_matrix_size(), factors[kRows];
    for (Index tile = 0; tile < tile_count_; ++tile) {
      GemmParams scores{height,
                        pad_to_lanes(get_tile_size(tile)),
                        width_,
                        a_.x.row(rows.begin),
                        width_,
                        1,
                        transposed_ + tile * tile_floats,
                        kColumns,
                        block + tile * kRows * kColumns,
                        kColumns};
      scores.prefetch_ranges[0] = {transposed_ + (tile + 1) * tile_floats, tile_floats};
      scores.prefetch_ranges[1] = {block + (tile + 1) * kRows * kColumns, height * kColumns};
      gemm(scores);
    }
    // The factors scale the GEMMs' small operands, which saves a pass over the block.
    Buffer scaled_x(height * stride_), dx(height * stride_);
    std::fill(a_.dx.row(rows.begin), a_.dx.row(rows.end), 0.0f);
    for (Index i = 0; i < height; ++i) {
      factors[i] = compute_row(rows.begin + i, block + i * kColumns, a_.dx.row(rows.begin + i));
      copy_scaled(scaled_x + i * stride_, a_.x.row(rows.begin + i), factors[i], width_);
    }
    for (Index tile = 0; tile < tile_count_; ++tile) {
      const float* exponentials = block + tile * kRows * kColumns;
      const Index size = get_tile_size(tile), start = tile * tile_floats;
      GemmParams to_rows{height, stride_, size, exponentials, kColumns, 1, packed_ + start, stride_, dx, stride_, true};
      GemmParams to_columns{width_,   pad_to_lanes(size),  height,   scaled_x,  1, stride_, exponentials,
                            kColumns, dtransposed + start, kColumns, accumulate};
      to_rows.prefetch_ranges[0] = {dtransposed + start, tile_floats};
      to_columns.prefetch_ranges[0] = {packed_ + start + tile_floats, tile_floats};
      to_columns.prefetch_ranges[1] = {exponentials + kRows * kColumns, height * kColumns};
      gemm(to_rows), gemm(to_columns);
    }
    for (Index i = 0; i < height; ++i) add_scaled(a_.dx.row(rows.begin + i), dx + i * stride_, factors[i], width_);
  }

  // Covers the candidates of `tiles`, and the unsampled ones up to the next tile.
  void write_candidate_gradients(Range tiles) const {
    const Range owned{tiles.begin ? sampled_[tiles.begin * kColumns] : 0,
                      tiles.end < tile_count_ ? sampled_[tiles.end * kColumns] : a_.candidates.rows()};
    for (Index candidate = owned.begin; candidate < owned.end; ++candidate)
      if (columns_[candidate] < 0) std::fill_n(a_.dcandidates.row(candidate), width_, 0.0f);
    Buffer unpacked(kColumns * width_);
    for (Index tile = tiles.begin; tile < tiles.end; ++tile) {
      const Index start = tile * kColumns * stride_, size = get_tile_size(tile);
      float* total = get_workspace(0) + start;
      for (Index partition = 1; partition < partition_count_; ++partition)
        for (Index i = 0; i < width_ * kColumns; i += kColumns)
          add_scaled(total + i, get_workspace(partition) + start + i, 1, pad_to_lanes(size));
      unpack_transposed(unpacked, size, width_, total, kColumns, false);
      for (Index i = 0; i < size; ++i)
        std::copy_n(unpacked + i * width_, width_, a_.dcandidates.row(sampled_[tile * kColumns + i]));
    }
    for (Index row = 0; row < a_.x.rows(); ++row) {
      if (a_.targets[row] < 0) continue;
      const auto add_gradient = [&](Index candidate, float gradient) {
        if (owned.contains(candidate)) add_scaled(a_.dcandidates.row(candidate), a_.x.row(row), gradient, width_);
      };
      add_gradient(a_.targets[row], target_gradients_[row]);
      for (Index entry = a_.offsets[row]; entry < a_.offsets[row + 1]; ++entry)
        add_gradient(a_.items[entry], a_.dpairs[entry]);
    }
  }
};

inline void sampled_cross_entropy_forward(Floats x, Floats candidates, Floats pair_values, Indices offsets,
                                          Indices items, Indices targets, Floats log_weights, float scale,
                                          Output losses, Output dx, Output dcandidates, Output dpairs) {
  check_argument(x.size() > 0 && candidates.row_size() == x.row_size() && log_weights.size() == candidates.rows() &&
                     targets.size() == x.rows() && offsets.size() == x.rows() + 1 && pair_values.size() == items.size(),
                 "sampled_cross_entropy: expected x [B, D], candidates [U, D], log_weights [U], targets [B], "
                 "offsets [B + 1], and as many pair values as items");
  check_argument(offsets[0] == 0 && offsets[x.rows()] == items.size() &&
                     std::is_sorted(offsets.data, offsets.data + offsets.size()),
                 "sampled_cross_entropy: offsets must be non-decreasing from 0 to the number of items");
  check_indices(items, candidates.rows()), check_indices(targets, candidates.rows(), kIgnoreIndex);
  static thread_local Buffer workspace;  // reused: page faults on a new buffer cost as much as a GEMM
  SampledSoftmax(
      {x, candidates, pair_values, offsets, items, targets, log_weights, scale, losses, dx, dcandidates, dpairs},
      workspace)
      .run();
}

}  // namespace fastsess
