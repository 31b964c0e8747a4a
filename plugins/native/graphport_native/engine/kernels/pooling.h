// Layers without weights: pools, means, upsampling and copies.
#pragma once

#include "finish.h"

namespace {

// The part of a window that lies inside the map.
struct Overlap {
  int first, end;
  // What an average divides by.
  int counted;

  INLINE Overlap(const Window& window, int place, int length, bool counts_padding) {
    int start = window.start(place);
    first = most(start, 0);
    end = least(start + window.size, length);
    counted =
        counts_padding ? least(start + window.size, length + window.after) - start : end - first;
  }
};

// Down the window's rows first, so that neighbouring windows share those results.
template <bool kLargest>
void pool(const Job& job) {
  const Layer& layer = *job.layer;
  const Plane& source = job.source(0);
  auto* columns = reinterpret_cast<Floats*>(job.scratch);
  auto join = [](Floats a, Floats b) { return kLargest ? most(a, b) : a + b; };
  for_each_strip(job, [&](Floats* values, int y, int x, int count, int channel) {
    const Window across = layer.columns;
    const int width = source.width;
    const bool counts_padding = layer.counts_padding;
    const ptrdiff_t pixel = source.pixel / 4;
    auto window = [&](int m) { return Overlap(across, x + m, width, counts_padding); };
    Overlap rows(layer.rows, y, source.height, counts_padding);
    int left = window(0).first, right = window(count - 1).end;
    for (int row = rows.first; row < rows.end; ++row) {
      const float* inputs = job.source(0, row, 0, channel);
      for (int column = left; column < right; ++column) {
        Floats input = load(inputs + column * pixel);
        columns[column - left] = row == rows.first ? input : join(columns[column - left], input);
      }
    }
    for (int m = 0; m < count; ++m) {
      Overlap own = window(m);
      Floats value = columns[own.first - left];
      _Pragma("GCC unroll 1") for (int column = own.first + 1; column < own.end; ++column) {
        value = join(value, columns[column - left]);
      }
      values[m] = kLargest ? value : value * (1 / static_cast<float>(rows.counted * own.counted));
    }
  });
}

// Row by row, which rounds less than one long sum.
INLINE void mean(const Job& job) {
  const Plane& source = job.source(0);
  for_each_strip(job, [&](Floats* values, int, int, int, int channel) {
    Floats total = {};
    for (int y = 0; y < source.height; ++y) {
      Floats sum = {};
      const float* inputs = job.source(0, y, 0, channel);
      for (int x = 0; x < source.width; ++x) sum += load(inputs + x * source.pixel / 4);
      total += sum;
    }
    values[0] = total / static_cast<float>(source.height * source.width);
  });
}

INLINE void upsample(const Job& job) {
  int rows = job.layer->rows.stride, columns = job.layer->columns.stride;
  ptrdiff_t pixel = job.source(0).pixel / 4;
  for_each_strip(job, [&](Floats* values, int y, int x, int count, int channel) {
    const float* input = job.source(0, y / rows, x / columns, channel);
    for (int m = 0, repeats = x % columns; m < count; ++m) {
      values[m] = load(input);
      if (++repeats == columns) input += pixel, repeats = 0;
    }
  });
}

INLINE void copy(const Job& job) {
  ptrdiff_t pixel = job.source(0).pixel / 4;
  for_each_strip(job, [&](Floats* values, int y, int x, int count, int channel) {
    const float* inputs = job.source(0, y, x, channel);
    if (job.layer->source_count == 1) {
      for (int m = 0; m < count; ++m) values[m] = load(inputs + m * pixel);
      return;
    }
    const Plane& other = job.source(1);
    int varies = other.height * other.width > 1;
    const float* factors = job.source(1, y * varies, x * varies, channel);
    ptrdiff_t step = varies * other.pixel / 4;
    for (int m = 0; m < count; ++m) values[m] = load(inputs + m * pixel) * load(factors + m * step);
  });
}

void any_above(const float* row, ptrdiff_t pitch, int channels, int count, float limit,
               uint8_t* out) {
  for (int x = 0; x < count; ++x, row += pitch) {
    int channel = 0, above = 0;
    Ints lanes = {};
    for (; channel + kLanes <= channels; channel += kLanes) lanes |= load(row + channel) > limit;
    for (int lane = 0; channel && lane < kLanes; ++lane) above |= lanes[lane];
    for (; channel < channels; ++channel) above |= row[channel] > limit;
    out[x] = above != 0;
  }
}

}  // namespace
