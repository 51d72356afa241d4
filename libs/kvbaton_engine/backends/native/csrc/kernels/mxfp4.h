// Products with MXFP4 weights. Each weight times its scale is a bf16 value, so these are the chains of a bf16 product.
#pragma once

#include "simd.h"

namespace kvbaton {
namespace {

constexpr Size kMxfp4Words = kMxfp4Block / 8;  // of one output's codes, in a block
// Up to so many rows widen the weights in registers. More share a widened copy of the panel.
constexpr int kMxfp4Rows = 4;

// The bf16 bits of a code's value: 0, 1/2, 1, 1 1/2, 2, 3, 4 or 6, with bit 3 for the sign. Zero has no sign here.
constexpr bf16 mxfp4_value(int code) {
  const int magnitude = code & 7;
  return magnitude ? bf16((code & 8) << 12 | (0x3f00 + (magnitude > 1 ? magnitude << 6 : 0))) : 0;
}

// What kLanes outputs' scales add to the exponents of a pair of bf16.
KVBATON_INLINE Shorts mxfp4_exponents(const uint8_t* scales) {
  const Words bytes = (Words)load_bytes(scales);
  return (Shorts)(bytes << 7 | bytes << 23) - (127 << 7);
}

// A word has four pairs of codes, one in each byte. This trades two of its nibbles for two others, which leaves the
// even codes in the lower half and the odd ones in the upper, both in the order 0, 2, 1, 3.
KVBATON_INLINE Shorts split_pairs(Words codes) {
  const Words difference = (codes ^ codes >> 12) & 0xf0f0;
  return (Shorts)(codes ^ difference ^ difference << 12);
}

// One of those four pairs, as bf16.
KVBATON_INLINE Words widen_pair(Shorts split, int pair, Shorts exponents) {
  const Shorts codes = split >> (pair % 2 * 8 + pair / 2 * 4);
#if defined(__AVX512F__)
  // The instruction looks at five bits, so the table has each value twice.
  constexpr Shorts kValues = []<int... i>(Lanes<i...>) {
    return Shorts{mxfp4_value(i % 16)...};
  }(std::make_integer_sequence<int, 32>());
  const Shorts values = (Shorts)_mm512_permutexvar_epi16((__m512i)codes, (__m512i)kValues);
  return (Words)(values != 0 ? values + exponents : values);
#else
  const Shorts magnitude = codes & 7;
  const Shorts values = ((codes & 8) << 12) + 0x3f00 + (magnitude == 1 ? Shorts{} : magnitude << 6);
  return (Words)(magnitude == 0 ? Shorts{} : values + exponents);
#endif
}

// Calls use(pair, vector, weights) for `vectors` of a panel's columns from `column` on, in the order of the pairs.
template <int vectors, class Use>
KVBATON_INLINE void each_mxfp4_pair(const Panel& panel, Size column, Use use) {
  constexpr Size kAhead = 8;  // blocks, for prefetching
  const uint32_t* codes = static_cast<const uint32_t*>(panel.values) + column;
  const uint8_t* scales = static_cast<const uint8_t*>(panel.scales) + column;
  for (Size pair = 0; pair < panel.pairs; scales += kPanel) {
    Shorts exponents[vectors];
    KVBATON_UNROLL for (int v = 0; v < vectors; ++v) exponents[v] = mxfp4_exponents(scales + v * kLanes);
    __builtin_prefetch(scales + 2 * kAhead * kPanel, 0, 2);
    for (Size word = 0; word < kMxfp4Words; ++word, codes += kPanel, pair += 4) {
      Shorts split[vectors];
      KVBATON_UNROLL for (int v = 0; v < vectors; ++v) {
        if (v * kLanes % 16 == 0) __builtin_prefetch(codes + kAhead * kMxfp4Words * kPanel + v * kLanes, 0, 2);
        split[v] = split_pairs(load<Words>(codes + v * kLanes));
      }
      KVBATON_UNROLL for (int i = 0; i < 4; ++i) {
        KVBATON_UNROLL for (int v = 0; v < vectors; ++v) use(pair + i, v, widen_pair(split[v], i, exponents[v]));
      }
    }
  }
}

void widen_mxfp4(const Panel given, bf16* widened) {
  each_mxfp4_pair<kPanel / kLanes>(
      given, 0, [&](Size pair, int v, Words weights) { store(widened + 2 * (pair * kPanel + v * kLanes), weights); });
}

// out[count][kPanel] = x * panel
template <int rows = kMxfp4Rows>
void multiply_mxfp4(Size count, const Operand* x, Size stride, const Panel panel, float* out) {
  if constexpr (rows > 1) {
    if (count < rows) return multiply_mxfp4<rows - 1>(count, x, stride, panel, out);
  }
  constexpr int kVectors = 2;
  for (Size column = 0; column < kPanel; column += kVectors * kLanes) {
    Floats sums[rows][kVectors] = {};
    each_mxfp4_pair<kVectors>(panel, column, [&](Size pair, int v, Words weights) __attribute__((always_inline)) {
      KVBATON_UNROLL for (int r = 0; r < rows; ++r) sums[r][v] = dot(sums[r][v], weights, x + r * stride + 2 * pair);
    });
    KVBATON_UNROLL for (int r = 0; r < rows; ++r) {
      KVBATON_UNROLL for (int v = 0; v < kVectors; ++v) store(out + r * kPanel + column + v * kLanes, sums[r][v]);
    }
  }
}

}  // namespace
}  // namespace kvbaton
