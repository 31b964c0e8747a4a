// The end of every layer: scale, bias, residual, activation and quantization.
//
// A kernel computes a strip of a row into a buffer that stays in the L1 cache, and this takes it
// from there. So each of these steps is written once, whatever the kernel.
#pragma once

#include "../kernels.h"
#include "vector.h"

namespace {

constexpr int kStripVectors = 160;

// `count` pixels from (y, x), for one vector of channels. They lie `pitch` vectors apart.
struct Strip {
  const Floats* values;
  int pitch;
  int y, x, count, channel;
};

template <Activation kActivation, bool kCoarse, int kCount>
INLINE void activate(Floats (&values)[kCount], Floats low, Floats high) {
  Floats powers[kCount];
  if constexpr (kActivation == Activation::kSigmoid || kActivation == Activation::kSilu) {
    UNROLLED for (int n = 0; n < kCount; ++n) powers[n] = -values[n];
    exponentials<kCoarse>(powers);
  }
  UNROLLED for (int n = 0; n < kCount; ++n) {
    Floats& x = values[n];
    if constexpr (kActivation == Activation::kClip) x = clamp(x, low, high);
    if constexpr (kActivation == Activation::kLeaky) x = x > 0 ? x : x * low;
    if constexpr (kActivation == Activation::kSigmoid) x = 1 / (1 + powers[n]);
    if constexpr (kActivation == Activation::kSilu) x /= 1 + powers[n];
    if constexpr (kActivation == Activation::kHardSwish)
      x *= clamp(x * (1.f / 6) + 0.5f, splat(0.f), splat(1.f));
  }
}

// The lowest byte of each lane is the stored one.
INLINE Ints quantize(Floats x, Floats factor, Floats zero) {
  constexpr float kLowest = kRounder + kFlip;
  return bits_as<Ints>(clamp(x * factor + (zero + kLowest), splat(kLowest), splat(kLowest + 255)));
}

template <Activation kActivation, bool kResidual, bool kFloats, bool kBytes>
void finish_as(const Job& job, const Strip& strip) {
  const Layer& layer = *job.layer;
  int channel = strip.channel, lanes = least(kLanes, layer.channels - channel);
  Floats scale = load(&layer.scale[channel]), bias = load(&layer.bias[channel]);
  Floats factor = load(&layer.factor[channel]), zero = load(&layer.zero[channel]);
  Floats low = splat(layer.low), high = splat(layer.high);
  bool residual_is_last = layer.residual_is_last;

  struct Cursor {
    uint8_t* place = nullptr;
    ptrdiff_t step = 0;
    INLINE uint8_t* next() { return (place += step) - step; }
  } residuals, floats, bytes;
  auto start = [&](const Plane& plane, int offset) {
    return Cursor{plane.row(strip.y) + strip.x * plane.pixel + offset, plane.pixel};
  };
  if (kResidual) {
    residuals = start(job.planes[layer.residual.plane()], 4 * (layer.residual.first + channel));
  }
  if (kFloats) floats = start(*job.floats, 4 * channel);
  if (kBytes) bytes = start(*job.bytes, channel);

  const Floats* from = strip.values;
  ptrdiff_t pitch = strip.pitch;
  auto finish_pixels = [&](auto count) __attribute__((always_inline)) {
    Floats x[count.value], added[count.value];
    UNROLLED for (int n = 0; n < count.value; ++n, from += pitch) {
      x[n] = *from * scale + bias;
      if (kResidual) added[n] = load(residuals.next());
      if (kResidual && !residual_is_last) x[n] += added[n];
    }
    activate<kActivation, !kFloats>(x, low, high);
    UNROLLED for (int n = 0; n < count.value; ++n) {
      if (kResidual && residual_is_last) x[n] += added[n];
      if (kFloats) store(floats.next(), x[n]);
      if (kBytes) store_bytes(bytes.next(), quantize(x[n], factor, zero), lanes);
    }
  };
  constexpr int kTogether = kSums < 20 ? 2 : 4;
  int left = strip.count;
  for (; left >= kTogether; left -= kTogether) finish_pixels(Constant<kTogether>{});
  _Pragma("GCC unroll 1") for (; left; --left) finish_pixels(Constant<1>{});
}

using Finish = void (*)(const Job&, const Strip&);

template <Activation kActivation, bool kResidual>
Finish finish_with(const Layer& layer) {
  if (!layer.has_bytes) return finish_as<kActivation, kResidual, true, false>;
  if (!layer.has_floats) return finish_as<kActivation, kResidual, false, true>;
  return finish_as<kActivation, kResidual, true, true>;
}

template <Activation kActivation>
Finish finish_with(const Layer& layer) {
  return layer.residual.exists() ? finish_with<kActivation, true>(layer)
                                 : finish_with<kActivation, false>(layer);
}

INLINE Finish finish_of(const Layer& layer) {
  switch (layer.activation) {
    case Activation::kClip:
      return finish_with<Activation::kClip>(layer);
    case Activation::kLeaky:
      return finish_with<Activation::kLeaky>(layer);
    case Activation::kSigmoid:
      return finish_with<Activation::kSigmoid>(layer);
    case Activation::kSilu:
      return finish_with<Activation::kSilu>(layer);
    default:
      return finish_with<Activation::kHardSwish>(layer);
  }
}

// For kernels that treat each channel alone. fill(values, y, x, count, channel) computes a strip.
template <typename Fill>
INLINE void for_each_strip(const Job& job, Fill fill) {
  constexpr int kPixels = 80;
  Floats values[kPixels];
  Finish finish = finish_of(*job.layer);
  for (int y = job.top; y < job.bottom; ++y) {
    for (int x = job.left; x < job.right; x += kPixels) {
      int count = least(kPixels, job.right - x);
      for (int channel = 0; channel < job.layer->channels; channel += kLanes) {
        fill(values, y, x, count, channel);
        finish(job, {values, 1, y, x, count, channel});
      }
    }
  }
}

}  // namespace
