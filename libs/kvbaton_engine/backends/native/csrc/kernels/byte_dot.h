// Sums of products of bytes, by the best instruction that there is. They are exact, so every version agrees.
#pragma once

#include "simd.h"

#if defined(__ARM_FEATURE_DOTPROD)
#include <arm_neon.h>
#endif

namespace kvbaton {
namespace {

using SignedShorts = int16_t __attribute__((vector_size(4 * kLanes)));
using SignedBytes = int8_t __attribute__((vector_size(4 * kLanes)));

// `ByteDot::add` adds to each lane of `sum` the products of its four codes, less kBias, and four int8 activations.
// `carry` must follow each run. A tile of kIntegerRows by kTileVectors of them fills the registers.
#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)

constexpr int kIntegerRows = kLanes == 16 ? 6 : 5;

template <int bits>
struct ByteDot {
  static constexpr int kBias = 0;
  Ints sum;

  KVBATON_INLINE void add(Words codes, Words x) {
    // With the intrinsics, GCC copies the sum to another register and back at each step.
#if defined(__AVX512VNNI__)
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(codes), "v"(x));
#else
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(codes), "x"(x));
#endif
  }
  KVBATON_INLINE void carry() {}
};

#elif defined(__AVX2__)

constexpr int kIntegerRows = kLanes == 16 ? 6 : 4;

#if defined(__AVX512F__)
KVBATON_INLINE SignedShorts pair_products(Words unsigned_bytes, Words x) {
  return (SignedShorts)_mm512_maddubs_epi16((__m512i)unsigned_bytes, (__m512i)x);
}
KVBATON_INLINE Ints add_halves(SignedShorts x) { return (Ints)_mm512_madd_epi16((__m512i)x, _mm512_set1_epi16(1)); }
KVBATON_INLINE Words with_signs(Words x, SignedBytes of) { return (Words)(of < 0 ? -(SignedBytes)x : (SignedBytes)x); }
#else
KVBATON_INLINE SignedShorts pair_products(Words unsigned_bytes, Words x) {
  return (SignedShorts)_mm256_maddubs_epi16((__m256i)unsigned_bytes, (__m256i)x);
}
KVBATON_INLINE Ints add_halves(SignedShorts x) { return (Ints)_mm256_madd_epi16((__m256i)x, _mm256_set1_epi16(1)); }
KVBATON_INLINE Words with_signs(Words x, SignedBytes of) { return (Words)_mm256_sign_epi8((__m256i)x, (__m256i)of); }
#endif

// The instruction sums two products in 16 bits, and saturates. A whole run of nibbles' products fits there. Two of
// bytes' fit only if the codes are centred, with their signs moved to the activations.
template <int bits>
struct ByteDot {
  static constexpr int kBias = bits == 8 ? 128 : 0;
  Ints sum;
  SignedShorts partial = {};

  KVBATON_INLINE void add(Words codes, Words x) {
    if constexpr (bits == 4) {
      partial += pair_products(codes, x);
      asm("" : "+v"(partial));  // or GCC computes all of a run's products first, and spills them
    } else {
      const SignedBytes centred = (SignedBytes)(codes ^ 0x80808080);
      sum += add_halves(pair_products(with_signs((Words)centred, centred), with_signs(x, centred)));
      asm("" : "+v"(sum));
    }
  }
  KVBATON_INLINE void carry() {
    if constexpr (bits == 4) sum += add_halves(std::exchange(partial, SignedShorts{}));
  }
};

#else

constexpr int kIntegerRows = 4;

template <int bits>
struct ByteDot {
  static constexpr int kBias = bits == 8 ? 128 : 0;
  Ints sum;

  KVBATON_INLINE void add(Words codes, Words x) {
    const Words centred = codes ^ kBias * 0x01010101u;
#if defined(__ARM_FEATURE_DOTPROD)
    sum = (Ints)vdotq_s32((int32x4_t)sum, (int8x16_t)centred, (int8x16_t)x);
#else
    auto lower = [](Words bytes) { return (SignedShorts)((Shorts)bytes << 8) >> 8; };
    auto upper = [](Words bytes) { return (SignedShorts)bytes >> 8; };
    const Words pairs = (Words)(lower(centred) * lower(x) + upper(centred) * upper(x));
    sum += ((Ints)(pairs << 16) >> 16) + ((Ints)pairs >> 16);
#endif
  }
  KVBATON_INLINE void carry() {}
};

#endif

}  // namespace
}  // namespace kvbaton
