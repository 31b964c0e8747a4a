// The vector layer. It is all that differs between instruction sets: the compiler's own vector
// types do the rest.
#pragma once

#include "../base.h"

#if defined(__SSE2__)
#include <immintrin.h>
#elif defined(__ARM_FEATURE_DOTPROD)
#include <arm_neon.h>
#endif

namespace {

// kSums is how many registers may hold sums, and kWidestBlock how many hold weights.
#if defined(__AVX512F__)
constexpr int kLanes = 16, kSums = 24, kWidestBlock = 4;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kSums = 10, kWidestBlock = 2;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kSums = 20, kWidestBlock = 4;
#else
constexpr int kLanes = 4, kSums = 8, kWidestBlock = 2;
#endif

#if defined(__ARM_FEATURE_DOTPROD)
constexpr uint8_t kFlip = 128;
#else
constexpr uint8_t kFlip = 0;
#endif

template <typename T, int kCount>
using Vector __attribute__((vector_size(sizeof(T) * kCount))) = T;
using Floats = Vector<float, kLanes>;
using Ints = Vector<int32_t, kLanes>;
using Words = Vector<uint32_t, kLanes>;
using Bytes = Vector<uint8_t, kLanes>;

template <int kValue>
struct Constant {
  static constexpr int value = kValue;
};

#define UNROLLED _Pragma("GCC unroll 32")

template <typename To, typename From>
INLINE To bits_as(From from) {
  return __builtin_bit_cast(To, from);
}

template <typename T = Floats>
INLINE T load(const void* from) {
  T value;
  memcpy(&value, from, sizeof value);
  return value;
}

template <typename T>
INLINE void store(void* to, T value) {
  memcpy(to, &value, sizeof value);
}

INLINE Floats splat(float value) { return value - Floats{}; }
INLINE Ints splat(int32_t value) { return value - Ints{}; }

// The low byte of each of the first `count` lanes.
INLINE void store_bytes(uint8_t* to, Ints values, int count) {
#if defined(__AVX512F__)
  _mm_mask_storeu_epi8(to, (1u << count) - 1, _mm512_cvtepi32_epi8(bits_as<__m512i>(values)));
#else
  Bytes bytes = __builtin_convertvector(values, Bytes);
  if (count == kLanes) return store(to, bytes);
  for (int lane = 0; lane < count; ++lane) to[lane] = bytes[lane];
#endif
}

INLINE Floats multiply_add(Floats sums, Floats inputs, Floats weights) {
  return sums + inputs * weights;
}

// In each lane, four bytes of input times four signed bytes of weights. Without VNNI, x86 adds
// pairs of products in 16 bits. The quantizer keeps each pair of weights small enough for that.
INLINE Ints multiply_add(Ints sums, Ints inputs, Ints weights) {
#if defined(__AVX512F__)
  auto x = bits_as<__m512i>(inputs), w = bits_as<__m512i>(weights);
#if defined(__AVX512VNNI__)
  return bits_as<Ints>(_mm512_dpbusd_epi32(bits_as<__m512i>(sums), x, w));
#else
  return sums + bits_as<Ints>(_mm512_madd_epi16(_mm512_maddubs_epi16(x, w), _mm512_set1_epi16(1)));
#endif
#elif defined(__AVX2__)
  auto x = bits_as<__m256i>(inputs), w = bits_as<__m256i>(weights);
#if defined(__AVXVNNI__)
  return bits_as<Ints>(_mm256_dpbusd_avx_epi32(bits_as<__m256i>(sums), x, w));
#else
  return sums + bits_as<Ints>(_mm256_madd_epi16(_mm256_maddubs_epi16(x, w), _mm256_set1_epi16(1)));
#endif
#elif defined(__ARM_FEATURE_DOTPROD)
  return vdotq_s32(sums, bits_as<int8x16_t>(inputs), bits_as<int8x16_t>(weights));
#else
  UNROLLED for (int shift = 0; shift < 32; shift += 8) {
    Ints weight = bits_as<Ints>(bits_as<Words>(weights) << (24 - shift)) >> 24;
    sums += (inputs >> shift & 255) * weight;
  }
  return sums;
#endif
}

// The sums of neighbouring lanes, those of `a` first.
INLINE Ints add_pairs(Ints a, Ints b) {
  Ints even, odd;
  UNROLLED for (int lane = 0; lane < kLanes; ++lane) {
    const Ints& from = lane < kLanes / 2 ? a : b;
    even[lane] = from[2 * lane % kLanes];
    odd[lane] = from[2 * lane % kLanes + 1];
  }
  return even + odd;
}

// The sums of neighbouring products.
INLINE Vector<int32_t, 4> multiply_pairs(Vector<int16_t, 8> a, Vector<int16_t, 8> b) {
#if defined(__SSE2__)
  return bits_as<Vector<int32_t, 4>>(_mm_madd_epi16(bits_as<__m128i>(a), bits_as<__m128i>(b)));
#else
  using Wide = Vector<int32_t, 8>;
  Wide each = __builtin_convertvector(a, Wide) * __builtin_convertvector(b, Wide);
  return __builtin_shufflevector(each, each, 0, 2, 4, 6) +
         __builtin_shufflevector(each, each, 1, 3, 5, 7);
#endif
}

// Adding this rounds a float to a whole number, which then stands in its lowest bits.
constexpr float kRounder = 3 << 22;

// A number, as a whole one and a rest from 0 to 1.
struct Exponent {
  Floats whole, rest;

#if defined(__AVX512F__)
  INLINE static Exponent of(Floats x) {
    return {x, _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC)};
  }
  // Times 2 to the whole number.
  INLINE Floats scale(Floats x) const { return _mm512_scalef_ps(x, whole); }
#else
  INLINE static Exponent of(Floats x) {
    constexpr float kLargest = 100;
    x = clamp(x, splat(-kLargest), splat(kLargest));
    Floats whole = (x - 0.5f) + kRounder;
    return {whole, x - (whole - kRounder)};
  }
  INLINE Floats scale(Floats x) const {
    return bits_as<Floats>(bits_as<Words>(x) + (bits_as<Words>(whole) << 23));
  }
#endif
};

// e to the power of each vector, in place. They go step by step together: one alone would keep the
// CPU waiting. The error is 3e-7, or 8e-5 with kCoarse, which is for results that become bytes.
template <bool kCoarse, int kCount>
INLINE void exponentials(Floats (&x)[kCount]) {
  constexpr float kLog2E = 1.44269504f;
  // Polynomials for 2 to the power of a number from 0 to 1.
  constexpr float kFine[] = {0.00187757667f, 0.00898934034f, 0.0558263176f,
                             0.240153617f,   0.693153073f,   0.999999925f};
  constexpr float kRough[] = {0.0780245222f, 0.226067171f, 0.695833527f, 0.999925221f};
  const float* terms = kCoarse ? kRough : kFine;
  Exponent parts[kCount];
  UNROLLED for (int n = 0; n < kCount; ++n) parts[n] = Exponent::of(x[n] * kLog2E);
  UNROLLED for (Floats& power : x) power = splat(terms[0]);
  UNROLLED for (int term = 1; term < (kCoarse ? 4 : 6); ++term) {
    UNROLLED for (int n = 0; n < kCount; ++n) x[n] = x[n] * parts[n].rest + terms[term];
  }
  UNROLLED for (int n = 0; n < kCount; ++n) x[n] = parts[n].scale(x[n]);
}

}  // namespace
