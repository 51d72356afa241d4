// The vector type that the kernels are written over, and all that differs between instruction sets.
//
// Lanes never meet except in `Sum`, `largest` and `transpose`, whose results do not depend on the vector's width.
// Only `dot` and `fused` round a multiplication and an addition as one.
#pragma once

#include <utility>

#include "../kernels.h"

#if defined(__AVX2__)
#include <immintrin.h>
#endif

#define KVBATON_INLINE inline __attribute__((always_inline))
#define KVBATON_UNROLL _Pragma("GCC unroll 16")

namespace kvbaton {
namespace {  // Each instruction set's copy must stay its own.

// A tile of kTileRows by kTileVectors sums fills the registers.
#if defined(__AVX512F__)
constexpr int kLanes = 16, kTileRows = 12, kTileVectors = 2;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kTileRows = 6, kTileVectors = 2;
#else
constexpr int kLanes = 4, kTileRows = 3, kTileVectors = 4;
#endif

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));  // often a pair of bf16 in each lane
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Shorts = uint16_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));

constexpr float kInfinity = __builtin_inff();

KVBATON_INLINE Size lesser(Size a, Size b) { return a < b ? a : b; }
KVBATON_INLINE Size greater(Size a, Size b) { return a > b ? a : b; }
KVBATON_INLINE Size round_up(Size n, Size unit) { return (n + unit - 1) / unit * unit; }

template <class T = Floats>
KVBATON_INLINE T load(const void* from) {
  T value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
KVBATON_INLINE void store(void* to, T value) {
  __builtin_memcpy(to, &value, sizeof value);
}

KVBATON_INLINE Floats splat(float x) { return x - Floats{}; }

// A load that is kept in a register. GCC would otherwise repeat it for each VDPBF16PS.
KVBATON_INLINE Words load_once(const bf16* from) {
  Words value = load<Words>(from);
#if defined(__AVX512BF16__)
  asm("" : "+v"(value));
#endif
  return value;
}

// Loads a vector of bf16 or, at the end of a head, half of one.
KVBATON_INLINE Words load_up_to(const bf16* from, Size count) {
  if (count >= 2 * kLanes) return load<Words>(from);
  Words half{};
  __builtin_memcpy(&half, from, sizeof half / 2);
  return half;
}

// A byte for each lane.
KVBATON_INLINE Ints load_bytes(const uint8_t* from) {
#if defined(__AVX512F__)
  return (Ints)_mm512_maskz_cvtepu8_epi32(0xffff, load<__m128i>(from));  // GCC 12 warns of the plain form
#elif defined(__AVX2__)
  return (Ints)_mm256_cvtepu8_epi32(_mm_loadu_si64(from));
#else
  return Ints{from[0], from[1], from[2], from[3]};
#endif
}

// To the nearest bf16, ties to even.
KVBATON_INLINE Floats round_to_bf16(Floats x) {
  const Words bits = (Words)x;
  return (Floats)(x == x ? (bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000 : Words{} + 0x7fc00000);
}

KVBATON_INLINE Floats load_bf16(const bf16* from) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  return (Floats)((Words)_mm256_cvtepu16_epi32(load<__m128i>(from)) << 16);  // GCC would convert it by halves
#else
  return (Floats)(__builtin_convertvector(load<Halves>(from), Words) << 16);
#endif
}

// Rounds, stores, and returns the values stored.
KVBATON_INLINE Floats store_bf16(bf16* to, Floats x) {
  x = round_to_bf16(x);
  store(to, __builtin_convertvector((Words)x >> 16, Halves));
  return x;
}

KVBATON_INLINE Floats store_bf16(float* to, Floats x) {
  store(to, x = round_to_bf16(x));
  return x;
}

#if !defined(__AVX512BF16__)
// The elements of pairs of bf16, as floats.
KVBATON_INLINE Floats odd(Words pairs) { return (Floats)(pairs & 0xffff0000); }
KVBATON_INLINE Floats even(Words pairs) { return (Floats)(pairs << 16); }

// sum + a * b with one rounding, where a and b are bf16 values.
KVBATON_INLINE Floats fused(Floats sum, Floats a, Floats b) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, sum);
#elif defined(__AVX2__)
  sum = _mm256_fmadd_ps(a, b, sum);
  asm volatile("" : "+x"(sum));  // or GCC reorders the loop of a full tile, which then spills
  return sum;
#elif defined(__FP_FAST_FMAF) || defined(__ARM_FEATURE_FMA)
  KVBATON_UNROLL for (int i = 0; i < kLanes; ++i) sum[i] = __builtin_fmaf(a[i], b[i], sum[i]);
  return sum;
#else
  // The product is exact, and a double is wide enough that rounding the sum twice is the same as rounding it once.
  using Doubles = double __attribute__((vector_size(8 * kLanes)));
  Doubles product = __builtin_convertvector(a, Doubles) * __builtin_convertvector(b, Doubles);
  return __builtin_convertvector(__builtin_convertvector(sum, Doubles) + product, Floats);
#endif
}
#endif

// An operand is a bf16 activation as products read it. With no instruction for pairs, widening a value costs as much
// as multiplying it, so it is widened once beforehand.
//
// `dot` adds to each lane the products of its pair of bf16 and the two operands: the odd one first, as VDPBF16PS does.
#if defined(__AVX512BF16__)
using Operand = bf16;

KVBATON_INLINE void to_operands(const bf16* from, Operand* to) { store(to, load<Halves>(from)); }

KVBATON_INLINE Floats dot(Floats sum, Words pairs, const Operand* x) {
  return _mm512_dpbf16_ps(sum, (__m512bh)pairs, (__m512bh)(Words{} + load<uint32_t>(x)));
}
#else
using Operand = float;

KVBATON_INLINE void to_operands(const bf16* from, Operand* to) { store(to, load_bf16(from)); }

KVBATON_INLINE Floats dot(Floats sum, Words pairs, const Operand* x) {
  return fused(fused(sum, odd(pairs), splat(x[1])), even(pairs), splat(x[0]));
}
#endif

// exp(x) for x <= 0, within 3e-7 of it; 0 below -80, which keeps clear of denormals. NaN stays NaN.
KVBATON_INLINE Floats exp_nonpositive(Floats x) {
  constexpr float kRounder = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
  Floats shifted = x * 1.44269504f + kRounder, n = shifted - kRounder;
  Floats r = x - n * 0.693359375f + n * 2.12194440e-4f;  // ln 2 in two parts, the first product being exact
  Floats series = r * (1.f / 720) + 1.f / 120;
  series = series * r + 1.f / 24;
  series = series * r + 1.f / 6;
  series = series * r + 0.5f;
  series = series * r + 1.f;
  series = series * r + 1.f;
  return x < -80.f ? Floats{} : series * (Floats)(((Words)shifted + 127) << 23);
}

KVBATON_INLINE Floats larger(Floats a, Floats b) { return a > b ? a : b; }

template <int... lane, class Vector>
KVBATON_INLINE Vector shuffle(Vector a, Vector b) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, lane...);
#else
  return __builtin_shuffle(a, b, Vector{lane...});
#endif
}

template <int... lane>
using Lanes = std::integer_sequence<int, lane...>;

// Interleaves the lower (0) or upper (1) halves of two vectors of integers.
template <int half, class Vector>
KVBATON_INLINE Vector zip(Vector a, Vector b) {
  constexpr int kCount = sizeof a / sizeof a[0];
  return [&]<int... lane>(Lanes<lane...>) {
    return shuffle<(half * kCount / 2 + lane / 2 + lane % 2 * kCount)...>(a, b);
  }(std::make_integer_sequence<int, kCount>());
}

KVBATON_INLINE float largest(Floats x) {
  KVBATON_UNROLL for (int n = 1; n < kLanes; n *= 2) {
    x = larger((Floats)zip<0>((Words)x, (Words)x), (Floats)zip<1>((Words)x, (Words)x));
  }
  return x[0];
}

KVBATON_INLINE void transpose(Words (&rows)[kLanes]) {
  KVBATON_UNROLL for (int n = 1; n < kLanes; n *= 2) {
    Words zipped[kLanes];
    KVBATON_UNROLL for (int i = 0; i < kLanes / 2; ++i) {
      zipped[2 * i] = zip<0>(rows[i], rows[i + kLanes / 2]);
      zipped[2 * i + 1] = zip<1>(rows[i], rows[i + kLanes / 2]);
    }
    KVBATON_UNROLL for (int i = 0; i < kLanes; ++i) rows[i] = zipped[i];
  }
}

// A sum along a row. Element i goes to partial sum i % kSumLanes, and those are folded in halves.
struct Sum {
  static constexpr int kParts = kSumLanes / kLanes;
  Floats parts[kParts];

  // `term(i)` gives the vector that begins at element i.
  template <class Term>
  KVBATON_INLINE void add(Size size, Term term) {
    for (Size i = 0; i < size; i += kSumLanes) {
      KVBATON_UNROLL for (int part = 0; part < kParts; ++part) parts[part] += term(i + part * kLanes);
    }
  }

  KVBATON_INLINE float total() const {
    float lanes[kSumLanes];
    __builtin_memcpy(lanes, parts, sizeof lanes);
    KVBATON_UNROLL for (int half = kSumLanes / 2; half; half /= 2) {
      KVBATON_UNROLL for (int i = 0; i < half; ++i) lanes[i] += lanes[i + half];
    }
    return lanes[0];
  }
};

}  // namespace
}  // namespace kvbaton
