// Depthwise convolution. It is always in FP32: it has little work, and loses much in INT8.
#pragma once

#include "finish.h"
#include "tile.h"

namespace {

INLINE const Floats* filter_of(const Layer& layer, int channel) {
  ptrdiff_t taps = ptrdiff_t{layer.rows.size} * layer.columns.size;
  return reinterpret_cast<const Floats*>(layer.weights.begin()) + channel / kLanes * taps;
}

// For the usual widths. Each input is loaded once, for all of the sums that need it.
template <int kWidth, int kStride>
void depthwise(const Job& job) {
  constexpr int kPixels = kSums < 20 ? 5 : 10;
  const Layer& layer = *job.layer;
  ptrdiff_t pixel = job.source(0).pixel / 4;
  for_each_strip(job, [&](Floats* values, int y, int x, int count, int channel) {
    const float* rows[kWidth];
    for (int row = 0; row < kWidth; ++row) {
      rows[row] = job.source(0, layer.rows.start(y) + row, layer.columns.start(x), channel);
    }
    const Floats* filter = filter_of(layer, channel);
    in_tiles<kPixels>(count, [&](auto pixels, int first) __attribute__((always_inline)) {
      Floats sums[pixels.value] = {};
      _Pragma("GCC unroll 1") for (int row = 0; row < kWidth; ++row) {
        const float* inputs = rows[row] + first * kStride * pixel;
        UNROLLED for (int column = 0; column < (pixels.value - 1) * kStride + kWidth; ++column) {
          Floats input = load(inputs + column * pixel);
          UNROLLED for (int m = 0; m < pixels.value; ++m) {
            int tap = column - m * kStride;
            if (tap >= 0 && tap < kWidth) sums[m] += input * filter[row * kWidth + tap];
          }
        }
      }
      UNROLLED for (int m = 0; m < pixels.value; ++m) values[first + m] = sums[m];
    });
  });
}

INLINE void any_depthwise(const Job& job) {
  const Window &rows = job.layer->rows, &columns = job.layer->columns;
  ptrdiff_t step = columns.stride * job.source(0).pixel / 4;
  for_each_strip(job, [&](Floats* values, int y, int x, int count, int channel) {
    memset(values, 0, count * sizeof(Floats));
    const Floats* weight = filter_of(*job.layer, channel);
    for (int row = 0; row < rows.size; ++row) {
      for (int column = 0; column < columns.size; ++column, ++weight) {
        const float* inputs = job.source(0, rows.start(y) + row * rows.dilation,
                                         columns.start(x) + column * columns.dilation, channel);
        for (int m = 0; m < count; ++m) values[m] += load(inputs + m * step) * *weight;
      }
    }
  });
}

INLINE void depthwise(const Job& job) {
  const Window &rows = job.layer->rows, &columns = job.layer->columns;
  bool plain = rows.size == columns.size && rows.dilation == 1 && columns.dilation == 1;
  if (plain && columns.size == 3 && columns.stride == 1) return depthwise<3, 1>(job);
  if (plain && columns.size == 3 && columns.stride == 2) return depthwise<3, 2>(job);
  if (plain && columns.size == 5 && columns.stride == 1) return depthwise<5, 1>(job);
  if (plain && columns.size == 5 && columns.stride == 2) return depthwise<5, 2>(job);
  any_depthwise(job);
}

}  // namespace
