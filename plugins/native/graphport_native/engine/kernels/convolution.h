// Dense convolution, in FP32 and in INT8.
#pragma once

#include "finish.h"
#include "tile.h"

namespace {

// Where the runs of one output row start. The rest of a long list is found as it is needed.
class RunStarts {
 public:
  INLINE RunStarts(const Job& job, int y) : job_(job), top_(job.layer->rows.start(y)) {
    for (int n = 0; n < least(job.layer->runs.size(), kKept); ++n) kept_[n] = find(n);
  }

  struct Start {
    const uint8_t* inputs;
    ptrdiff_t pitch;
  };

  INLINE Start operator[](int n) const { return n < kKept ? kept_[n] : find(n); }

 private:
  static constexpr int kKept = 32;

  INLINE Start find(int n) const {
    const Run& run = job_.layer->runs[n];
    const Plane& plane = job_.planes[run.plane];
    const Window& columns = job_.layer->columns;
    return {plane.row(top_ + run.row) + run.offset - columns.before * plane.pixel,
            columns.stride * plane.pixel};
  }

  const Job& job_;
  int top_;
  Start kept_[kKept];
};

// One block of output channels. Its weights stay in the cache while the rows go by.
template <typename Sum, int kVectors, bool kSplit = false>
void convolve_block(const Job& job, const Block& block) {
  // More pixels would need more pointers than there are registers.
  constexpr int kPixels = kSums / kVectors < 10 ? kSums / kVectors : 10;
  constexpr int kResults = Tile<Sum, 1, kVectors, kSplit>::kResults;
  constexpr int kStripPixels = kStripVectors / kResults / kPixels * kPixels;
  const Layer& layer = *job.layer;
  Finish finish = finish_of(layer);
  Floats values[kStripPixels * kResults];
  for (int y = job.top; y < job.bottom; ++y) {
    RunStarts starts(job, y);
    for (int x = job.left; x < job.right; x += kStripPixels) {
      int count = least(kStripPixels, job.right - x);
      in_tiles<kPixels>(count, [&](auto pixels, int first) __attribute__((always_inline)) {
        Tile<Sum, pixels.value, kVectors, kSplit> tile;
        tile.start(&layer.first_sums[block.channel]);
        const auto* weights = reinterpret_cast<const Sum*>(&layer.weights[block.first_weight]);
        int n = 0;
        do {
          auto [inputs, pitch] = starts[n];
          weights = tile.add(inputs + (x + first) * pitch, pitch, layer.runs[n].bytes, weights);
        } while (++n < layer.runs.size());
        tile.write(&values[first * kResults], kResults);
      });
      for (int n = 0; n < kResults; ++n) {
        finish(job, {values + n, kResults, y, x, count, block.channel + n * kLanes});
      }
    }
  }
}

template <typename Sum, int kVectors = kWidestBlock>
INLINE void convolve_whole_vectors(const Job& job, const Block& block) {
  if (block.vectors == kVectors) return convolve_block<Sum, kVectors>(job, block);
  if constexpr (kVectors > 1) convolve_whole_vectors<Sum, kVectors - 1>(job, block);
}

INLINE void convolve(const Job& job) {
  for (const Block& block : job.layer->blocks) {
    if (!job.layer->is_int8()) {
      convolve_whole_vectors<Floats>(job, block);
    } else if (!block.split) {
      convolve_whole_vectors<Ints>(job, block);
    } else if constexpr (kLanes == kMostLanes) {
      block.vectors == 1 ? convolve_block<Ints, 1, true>(job, block)
                         : convolve_block<Ints, 3, true>(job, block);
    }
  }
}

}  // namespace
