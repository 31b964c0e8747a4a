// All kernels for one instruction set. The compiler's flags choose it, and KERNELS names it.
#include "attention.h"
#include "convolution.h"
#include "depthwise.h"
#include "pixels.h"
#include "pooling.h"

static void compute(const Job& job) {
  switch (job.layer->kind) {
    case Kind::kInput:
      return take_input(job);
    case Kind::kConvolution:
      return convolve(job);
    case Kind::kDepthwise:
      return depthwise(job);
    case Kind::kMaxPool:
      return pool<true>(job);
    case Kind::kAveragePool:
      return pool<false>(job);
    case Kind::kMean:
      return mean(job);
    case Kind::kUpsample:
      return upsample(job);
    case Kind::kCopy:
      return copy(job);
    case Kind::kAttention:
      return Attention(job).compute();
  }
}

#define DEFINE(name)                                                        \
  extern const Kernels kernels_##name;                                      \
  const Kernels kernels_##name = {#name,   kLanes,    kWidestBlock,  kFlip, \
                                  compute, any_above, blend_columns, blend_rows}
#define DEFINE_EXPANDED(name) DEFINE(name)
DEFINE_EXPANDED(KERNELS);
