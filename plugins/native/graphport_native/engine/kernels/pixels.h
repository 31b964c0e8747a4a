// Before the network: resizing, and taking the input in.
#pragma once

#include "finish.h"

namespace {

// These two round as OpenCV's bilinear resize does, so that the pixels are the verified ones.
// `out` has room for one more value than it gets.
void blend_columns(const uint8_t* row, int width, const Tap* taps, int count, int16_t* out) {
  int x = 0;
#if defined(__AVX512BW__)
  // Five pixels at a time, while their sources lie within 64 bytes.
  for (; x + 8 <= count && taps[x].place + 22 <= width && taps[x + 4].place - taps[x].place < 20;
       x += 5, out += 15) {
    const Ints kChannels = {0, 1, 2, 0, 1, 2, 0, 1, 2, 0, 1, 2, 0, 1, 2, 0};
    Ints five = load<Ints>(taps + x);
    Ints places =
        __builtin_shufflevector(five, five, 0, 0, 0, 2, 2, 2, 4, 4, 4, 6, 6, 6, 8, 8, 8, 8) -
        taps[x].place;
    Ints weights =
        __builtin_shufflevector(five, five, 1, 1, 1, 3, 3, 3, 5, 5, 5, 7, 7, 7, 9, 9, 9, 9);
    places += places + places + kChannels;
    const uint8_t* sources = row + ptrdiff_t{3} * taps[x].place;
    __m512i pairs = _mm512_permutex2var_epi16(_mm512_cvtepu8_epi16(load<__m256i>(sources)),
                                              bits_as<__m512i>(places | (places + 3) << 16),
                                              _mm512_cvtepu8_epi16(load<__m256i>(sources + 32)));
    Ints sums = bits_as<Ints>(_mm512_madd_epi16(pairs, bits_as<__m512i>(weights)));
    store(out, __builtin_convertvector(sums >> 4, Vector<int16_t, kLanes>));
  }
#endif
  for (; x < count && taps[x].place + 3 <= width; ++x, out += 3) {  // it loads 8 bytes
    auto bytes = bits_as<Vector<uint8_t, 16>>(
        Vector<uint64_t, 2>{load<uint64_t>(row + ptrdiff_t{3} * taps[x].place)});
    auto pairs =
        __builtin_shufflevector(bytes, bytes, 0, 8, 3, 8, 1, 8, 4, 8, 2, 8, 5, 8, 8, 8, 8, 8);
    auto weights = load<int32_t>(taps[x].weights) - Vector<int32_t, 4>{};
    auto sums =
        multiply_pairs(bits_as<Vector<int16_t, 8>>(pairs), bits_as<Vector<int16_t, 8>>(weights));
    store(out, __builtin_convertvector(sums >> 4, Vector<int16_t, 4>));
  }
  for (; x < count; ++x) {
    const uint8_t* left = row + ptrdiff_t{3} * taps[x].place;
    const uint8_t* right = taps[x].place + 1 < width ? left + 3 : left;
    for (int n = 0; n < 3; ++n) {
      *out++ =
          static_cast<int16_t>((left[n] * taps[x].weights[0] + right[n] * taps[x].weights[1]) >> 4);
    }
  }
}

void blend_rows(const int16_t* first, const int16_t* second, Tap tap, int count,
                uint8_t* __restrict out) {
  for (int n = 0; n < count; ++n) {
    auto upper = static_cast<int16_t>(first[n] * tap.weights[0] >> 16);
    auto lower = static_cast<int16_t>(second[n] * tap.weights[1] >> 16);
    out[n] = static_cast<uint8_t>(static_cast<int16_t>(upper + lower + 2) >> 2);
  }
}

// An INT8 network's first layer can have the pixels' own grid.
INLINE bool takes_pixels_as_they_are(const Job& job) {
  const Layer& layer = *job.layer;
  bool same = job.input->is_bytes && !layer.has_floats;
  for (int n = 0; same && n < layer.channels; ++n) {
    float black = layer.bias[n] * layer.factor[n] + layer.zero[n];
    float white = black + 255 * layer.scale[n] * layer.factor[n];
    same = __builtin_fabsf(black) < 0.25f && __builtin_fabsf(white - 255) < 0.25f;
  }
  return same;
}

// The input has few channels, so vectors go along the row.
template <typename Value>
INLINE void take_channel(const Job& job, int y, int channel, const Value* from, ptrdiff_t step) {
  const Layer& layer = *job.layer;
  ptrdiff_t channels = layer.channels, width = job.input->width;
  float scale = layer.scale[channel], bias = layer.bias[channel];
  if (layer.has_floats) {
    float* to = job.floats->floats(y, 0, channel);
    for (ptrdiff_t x = 0; x < width; ++x) to[x * channels] = from[x * step] * scale + bias;
  }
  uint8_t* to = layer.has_bytes ? job.bytes->row(y) + channel : nullptr;
  for (ptrdiff_t x = 0; to && x < width; x += kLanes) {
    int lanes = static_cast<int>(least<ptrdiff_t>(kLanes, width - x));
    Floats values = {};
    for (int n = 0; n < lanes; ++n) values[n] = from[(x + n) * step] * scale + bias;
    Ints rounded = quantize(values, splat(layer.factor[channel]), splat(layer.zero[channel]));
    for (int n = 0; n < lanes; ++n) to[(x + n) * channels] = static_cast<uint8_t>(rounded[n]);
  }
}

INLINE void take_input(const Job& job) {
  const Input& input = *job.input;
  ptrdiff_t channels = job.layer->channels, width = input.width;
  bool copies = takes_pixels_as_they_are(job);
  for (int y = job.top; y < job.bottom; ++y) {
    const uint8_t* pixels = static_cast<const uint8_t*>(input.data) + y * width * channels;
    if (copies) {
      uint8_t* to = job.bytes->row(y);
      for (ptrdiff_t n = 0; n < width * channels; ++n) to[n] = pixels[n] ^ kFlip;
      continue;
    }
    for (int channel = 0; channel < channels; ++channel) {
      if (input.is_bytes) {
        take_channel(job, y, channel, pixels + channel, channels);
      } else {
        ptrdiff_t row = ptrdiff_t{channel} * input.height + y;
        take_channel(job, y, channel, static_cast<const float*>(input.data) + row * width, 1);
      }
    }
  }
}

}  // namespace
