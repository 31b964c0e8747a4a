// What the kernels are given. kernels/all.cc is compiled once for each instruction set.
#pragma once

#include "table.h"

// A map with its channels last. Each row has room for padding on both of its sides.
struct Plane {
  uint8_t* data;
  // A row of padding, which stands for all rows above and below the map.
  uint8_t* padding;
  int height, width;
  // Fewer than `height` if only the latest rows are kept.
  int kept_rows;
  ptrdiff_t pixel, pitch;
  // 2^32 over `kept_rows`, rounded up, since a division is slow. It is 0 if all rows are kept.
  int64_t reciprocal;

  INLINE uint8_t* row(int y) const {
    if (y < 0 || y >= height) return padding;
    return data + (y - (y * reciprocal >> 32) * kept_rows) * pitch;
  }

  INLINE float* floats(int y, int x, int channel) const {
    return reinterpret_cast<float*>(row(y) + x * pixel) + channel;
  }
};

// The network's input: bytes with their channels last, or planes of floats.
struct Input {
  const void* data;
  bool is_bytes;
  int height, width;
};

// A rectangle of one layer's output.
struct Job {
  const Layer* layer;
  // All planes, and this layer's two.
  const Plane* planes;
  const Plane* floats;
  const Plane* bytes;
  const Input* input;
  float* scratch;
  int top, bottom, left, right;

  INLINE const Plane& source(int n) const { return planes[layer->sources[n].plane()]; }
  INLINE const float* source(int n, int y, int x, int channel) const {
    return source(n).floats(y, x, layer->sources[n].first + channel);
  }
};

// Bilinear resizing takes two neighbours, with weights that add up to 2048.
struct Tap {
  int32_t place;
  int16_t weights[2];
};

struct Kernels {
  const char* name;
  // Of a vector, and the most vectors in a block of a convolution's output channels.
  int lanes, widest_block;
  // Arm's dot product is signed, so there each stored byte has its top bit flipped.
  uint8_t flip;
  void (*compute)(const Job& job);
  // For `count` pixels that lie `pitch` floats apart: whether a channel is above `limit`.
  void (*any_above)(const float* row, ptrdiff_t pitch, int channels, int count, float limit,
                    uint8_t* out);
  // Across a row of `width` pixels, and then between two such results.
  void (*blend_columns)(const uint8_t* row, int width, const Tap* taps, int count, int16_t* out);
  void (*blend_rows)(const int16_t* first, const int16_t* second, Tap tap, int count, uint8_t* out);
};

// Attention takes this many queries at a time, and pads its keys and channels to this multiple.
constexpr int kQueries = 4, kAttentionStep = 2 * kMostLanes;

INLINE size_t attention_scratch(size_t cells, int key_channels, int value_channels) {
  size_t channels = key_channels + round_up(value_channels, kAttentionStep) + kQueries;
  return round_up<size_t>(cells, kAttentionStep) * channels;
}

// The kernels that this CPU can run, the fastest first. Null past the last.
const Kernels* supported_kernels(int place);

// Lays a layer's weights out for these kernels.
bool pack(Layer& layer, const Table& table, const Kernels& kernels);
