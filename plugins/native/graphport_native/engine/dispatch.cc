// Choosing among the builds of the kernels.
#include "kernels.h"

extern const Kernels kernels_portable;

#if defined(__x86_64__)
#include <cpuid.h>

extern const Kernels kernels_avx2, kernels_avx_vnni, kernels_avx512, kernels_avx512_vnni;

namespace {

struct Registers {
  unsigned a, b, c, d;
};

Registers cpuid(unsigned leaf, unsigned part) {
  Registers found = {};
  __get_cpuid_count(leaf, part, &found.a, &found.b, &found.c, &found.d);
  return found;
}

bool has(unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; }

int list_fast_kernels(const Kernels** list) {
  if (!has(cpuid(1, 0).c, bit_OSXSAVE | bit_AVX | bit_FMA)) return 0;
  // The system must also save the wider registers.
  constexpr unsigned kSavesYmm = 0x06, kSavesZmm = 0xe6, kAvxVnni = 1 << 4;
  unsigned saved = 0, high = 0;
  __asm__("xgetbv" : "=a"(saved), "=d"(high) : "c"(0));
  Registers features = cpuid(7, 0);
  if (!has(saved, kSavesYmm) || !has(features.b, bit_AVX2)) return 0;
  bool avx512 = has(saved, kSavesZmm) &&
                has(features.b, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL);
  int count = 0;
  if (avx512 && has(features.c, bit_AVX512VNNI)) list[count++] = &kernels_avx512_vnni;
  if (avx512) list[count++] = &kernels_avx512;
  if (features.a >= 1 && has(cpuid(7, 1).a, kAvxVnni)) list[count++] = &kernels_avx_vnni;
  list[count++] = &kernels_avx2;
  return count;
}

}  // namespace

#elif defined(__aarch64__)
#include <sys/auxv.h>

extern const Kernels kernels_neon_dot;

static int list_fast_kernels(const Kernels** list) {
  constexpr unsigned long kDotProduct = 1 << 20;  // HWCAP_ASIMDDP
  list[0] = &kernels_neon_dot;
  return getauxval(AT_HWCAP) & kDotProduct ? 1 : 0;
}

#endif

const Kernels* supported_kernels(int place) {
  const Kernels* list[8];
  int count = list_fast_kernels(list);
  list[count++] = &kernels_portable;
  return place < count ? list[place] : nullptr;
}
