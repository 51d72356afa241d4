// Between FP8 and bf16. Widening is exact.
#pragma once

#include "simd.h"

namespace kvbaton {
namespace {

// FP8 values that are widened at a time: one vector of them.
constexpr Size kWide = 4 * kLanes;

struct Widened {
  Words first, second;
};

// Copying the struct whole would take it through the stack.
KVBATON_INLINE void store(bf16* to, Widened both) {
  store(to, both.first);
  store(to + 2 * kLanes, both.second);
}

// Moves the fields and rebiases the exponent, which is right for all but zero, the subnormals and NaN.
constexpr bf16 rebiased(int code) { return bf16((code & 0x80) << 8 | ((code & 0x7f) + (120 << 3)) << 4); }

constexpr bf16 widened(int code) {
  const int magnitude = code & 0x7f, sign = (code & 0x80) << 8;
  if (magnitude == 0x7f) return bf16(sign | 0x7fc0);
  return magnitude < 8 ? bf16(sign | __builtin_bit_cast(uint32_t, magnitude * 0x1p-9f) >> 16) : rebiased(code);
}

#if defined(__AVX2__)

using Bytes = uint8_t __attribute__((vector_size(kWide)));

// A table of 16 bytes, repeated across the vector.
template <int (*entry)(int)>
constexpr Bytes kTable =
    []<int... i>(Lanes<i...>) { return Bytes{uint8_t(entry(i % 16))...}; }(std::make_integer_sequence<int, kWide>());

// Gives the entry that the low four bits of `index` name, or 0 if its top bit is set.
KVBATON_INLINE Bytes look_up(Bytes table, Bytes index) {
#if defined(__AVX512F__)
  return (Bytes)_mm512_shuffle_epi8((__m512i)table, (__m512i)index);
#else
  return (Bytes)_mm256_shuffle_epi8((__m256i)table, (__m256i)index);
#endif
}

constexpr int upper_byte(int nibble) { return rebiased(nibble << 4) >> 8; }
// The bits that `rebiased` gets wrong, for NaN and then for the least magnitudes.
constexpr int lower_fix(int i) { return widened((i - 1) & 0x7f) ^ rebiased((i - 1) & 0x7f); }
constexpr int upper_fix(int i) { return lower_fix(i) >> 8; }

// Makes the lower and the upper bytes of all the results apart, and then interleaves them.
KVBATON_INLINE Widened widen(const fp8* from) {
  // The instructions that interleave keep within each 16 bytes, so eights are dealt out to suit them.
  using Eights = uint64_t __attribute__((vector_size(kWide)));
  const Eights eights = load<Eights>(from);
  const Bytes codes = [&]<int... i>(Lanes<i...>) {
    return (Bytes)shuffle<(i / 2 + i % 2 * kWide / 16)...>(eights, eights);
  }(std::make_integer_sequence<int, kWide / 8>());
  const Bytes special = ((codes + 1) & 0x7f) + 0x70;
  const Bytes lower = ((Bytes)((Shorts)codes << 4) & 0xf0) ^ look_up(kTable<lower_fix>, special);
  const Bytes upper =
      look_up(kTable<upper_byte>, (Bytes)((Shorts)codes >> 4) & 0x0f) ^ look_up(kTable<upper_fix>, special);
#if defined(__AVX512F__)
  return {(Words)_mm512_unpacklo_epi8((__m512i)lower, (__m512i)upper),
          (Words)_mm512_unpackhi_epi8((__m512i)lower, (__m512i)upper)};
#else
  return {(Words)_mm256_unpacklo_epi8((__m256i)lower, (__m256i)upper),
          (Words)_mm256_unpackhi_epi8((__m256i)lower, (__m256i)upper)};
#endif
}

#else

struct WideningTable {
  bf16 entries[256];
  constexpr WideningTable() {
    for (int code = 0; code < 256; ++code) entries[code] = widened(code);
  }
};
constexpr WideningTable kWidening;

KVBATON_INLINE Widened widen(const fp8* from) {
  return [&]<int... i>(Lanes<i...>) {
    return Widened{(Words)Shorts{kWidening.entries[from[i]]...},
                   (Words)Shorts{kWidening.entries[from[kWide / 2 + i]]...}};
  }(std::make_integer_sequence<int, kWide / 2>());
}

#endif

// Reads no more than `count` values, for the end of a head.
KVBATON_INLINE Widened widen_up_to(const fp8* from, Size count) {
  if (count >= kWide) return widen(from);
  fp8 some[kWide] = {};
  for (Size i = 0; i < count; i += 16) __builtin_memcpy(some + i, from + i, 16);
  return widen(some);
}

void narrow(const bf16* x, float scale, Size size, fp8* out) {
  using Codes = fp8 __attribute__((vector_size(kLanes)));
  constexpr float kRounder = 0x1p14f;  // adding it leaves the nearest multiple of the least subnormal in the low bits
  for (Size i = 0; i < size; i += kLanes) {
    const Floats value = load_bf16(x + i) / scale;
    const Floats magnitude = (Floats)((Words)value & 0x7fffffff);
    const Words bits = (Words)(magnitude < 448.f ? magnitude : splat(448.f));
    const Words normal = ((bits + 0x7ffff + (bits >> 20 & 1)) >> 20) - (120 << 3);
    const Words code = magnitude < 0x1p-6f ? (Words)(magnitude + kRounder) & 0xf : normal;
    store(out + i,
          __builtin_convertvector(value == value ? code | ((Words)value >> 24 & 0x80) : Words{} + 0x7f, Codes));
  }
}

}  // namespace
}  // namespace kvbaton
