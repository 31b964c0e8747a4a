// One head of attention over all cells of a map: softmax(queries x keys) x values.
#pragma once

#include "finish.h"
#include "tile.h"

namespace {

class Attention {
 public:
  explicit Attention(const Job& job)
      : job_(job),
        cells_(job.source(1).height * job.source(1).width),
        padded_cells_(round_up(cells_, kBlock)),
        key_channels_(job.layer->sources[1].channels),
        value_channels_(round_up(job.layer->channels, kBlock)),
        keys_(job.scratch),
        values_(keys_ + padded_cells_ * key_channels_),
        scores_(values_ + padded_cells_ * value_channels_) {}

  void compute() {
    pack();
    for (int y = job_.top; y < job_.bottom; ++y) {
      in_tiles<kQueries>(job_.right - job_.left, [&](auto queries, int first) {
        answer<queries.value>(y, job_.left + first);
      });
    }
  }

 private:
  static constexpr int kVectors = 2, kBlock = kVectors * kLanes;

  // Keys and values are laid out as the weights of a convolution are.
  void pack() {
    memset(keys_, 0, (scores_ - keys_) * sizeof(float));
    for (int cell = 0, width = job_.source(1).width; cell < cells_; ++cell) {
      const float* key = job_.source(1, cell / width, cell % width, 0);
      float* column = keys_ + cell / kBlock * key_channels_ * kBlock + cell % kBlock;
      for (ptrdiff_t n = 0; n < key_channels_; ++n) column[n * kBlock] = key[n];
      const float* value = job_.source(2, cell / width, cell % width, 0);
      for (int n = 0; n < job_.layer->channels; n += kBlock) {
        size_t size = least(kBlock, job_.layer->channels - n) * sizeof(float);
        memcpy(values_ + n * padded_cells_ + ptrdiff_t{cell} * kBlock, value + n, size);
      }
    }
  }

  template <int kCount>
  void answer(int y, int x) {
    Tile<Floats, kCount, kVectors> tile;
    auto multiply = [&](const float* inputs, ptrdiff_t pitch, ptrdiff_t steps, const float* weights)
                        __attribute__((always_inline)) {
                          tile.start(nullptr);
                          tile.add(reinterpret_cast<const uint8_t*>(inputs), pitch, 4 * steps,
                                   reinterpret_cast<const Floats*>(weights));
                        };
    const float* queries = job_.source(0, y, x, 0);
    for (ptrdiff_t cell = 0; cell < padded_cells_; cell += kBlock) {
      multiply(queries, job_.source(0).pixel, key_channels_, keys_ + cell * key_channels_);
      tile.write(reinterpret_cast<Floats*>(scores_ + cell), padded_cells_ / kLanes);
    }
    for (int m = 0; m < kCount; ++m) softmax(scores_ + m * padded_cells_);
    Finish finish = finish_of(*job_.layer);
    for (int channel = 0; channel < job_.layer->channels; channel += kBlock) {
      Floats results[kCount * kVectors];
      multiply(scores_, 4 * padded_cells_, cells_, values_ + channel * padded_cells_);
      tile.write(results, kVectors);
      for (int n = 0; n < kVectors && channel + n * kLanes < job_.layer->channels; ++n) {
        finish(job_, {results + n, kVectors, y, x, kCount, channel + n * kLanes});
      }
    }
  }

  void softmax(float* scores) const {
    for (ptrdiff_t cell = cells_; cell < padded_cells_; ++cell) scores[cell] = -1e30f;
    auto *first = reinterpret_cast<Floats*>(scores), *end = first + padded_cells_ / kLanes;
    Floats peaks = *first, sums = {};
    for (Floats* each = first; each < end; ++each) peaks = most(peaks, *each);
    float peak = peaks[0], sum = 0;
    for (int lane = 1; lane < kLanes; ++lane) peak = most<float>(peak, peaks[lane]);
    for (Floats* each = first; each < end; ++each) {
      Floats powers[] = {*each - peak};
      exponentials<false>(powers);
      sums += * each = powers[0];
    }
    for (int lane = 0; lane < kLanes; ++lane) sum += sums[lane];
    for (Floats* each = first; each < end; ++each) *each *= 1 / sum;
  }

  const Job& job_;
  int cells_;
  ptrdiff_t padded_cells_, key_channels_, value_channels_;
  float *keys_, *values_, *scores_;
};

}  // namespace
