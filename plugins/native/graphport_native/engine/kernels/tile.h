// A small matrix product, whose sums stay in registers.
#pragma once

#include "vector.h"

namespace {

// `Sum` is Floats, or Ints for INT8. In each step a pixel's next four bytes go to all lanes, or
// with kSplit its next eight bytes go to all pairs of lanes.
template <typename Sum, int kPixels, int kVectors, bool kSplit = false>
struct Tile {
  static constexpr int kResults = kSplit ? (kVectors + 1) / 2 : kVectors;
  Sum sums[kPixels][kVectors];

  INLINE void start(const void* first_sums) {
    UNROLLED for (int m = 0; m < kPixels; ++m) {
      UNROLLED for (int n = 0; n < kVectors; ++n) {
        sums[m][n] = first_sums ? load<Sum>(static_cast<const Sum*>(first_sums) + n) : Sum{};
      }
    }
  }

  // The pixels' inputs lie `pitch` bytes apart. Returns the weights that follow.
  INLINE const Sum* add(const uint8_t* inputs, ptrdiff_t pitch, ptrdiff_t bytes,
                        const Sum* weights) {
    const uint8_t* end = inputs + bytes;
    _Pragma("GCC unroll 1") do {
      UNROLLED for (int m = 0; m < kPixels; ++m) {
        Sum input = broadcast(inputs + m * pitch);
        UNROLLED for (int n = 0; n < kVectors; ++n) {
          sums[m][n] = multiply_add(sums[m][n], input, weights[n]);
        }
      }
      weights += kVectors;
      inputs += kSplit ? 8 : 4;
    }
    while (inputs < end);
    return weights;
  }

  INLINE void write(Floats* to, ptrdiff_t pitch) const {
    UNROLLED for (int m = 0; m < kPixels; ++m) {
      UNROLLED for (int n = 0; n < kResults; ++n) {
        Sum sum = sums[m][n];
        if constexpr (kSplit)
          sum = add_pairs(sums[m][2 * n], sums[m][least(2 * n + 1, kVectors - 1)]);
        to[m * pitch + n] = __builtin_convertvector(sum, Floats);
      }
    }
  }

 private:
  INLINE static Sum broadcast(const uint8_t* input) {
    if constexpr (kSplit)
      return bits_as<Sum>(load<uint64_t>(input) - Vector<uint64_t, kLanes / 2>{});
    return splat(load<decltype(+Sum{}[0])>(input));
  }
};

// Covers `count` pixels by calls of tile(Constant<pixels>, first), the largest tiles first.
template <int kPixels, typename Compute>
INLINE void in_tiles(int count, Compute tile, int done = 0) {
  for (; done + kPixels <= count; done += kPixels) tile(Constant<kPixels>{}, done);
  constexpr int kSmaller = kPixels > 4 ? 4 : kPixels / 2;
  if constexpr (kSmaller > 0) in_tiles<kSmaller>(count, tile, done);
}

}  // namespace
