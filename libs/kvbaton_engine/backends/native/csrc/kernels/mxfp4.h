// Products with MXFP4 weights. Each weight times its scale is a bf16 value, so these are the chains of a bf16 product.
#pragma once

#include "fp8.h"

namespace kvbaton {
namespace {

constexpr Size kMxfp4Words = kMxfp4Block / 8;  // of one output's codes, in a block
// Up to so many rows widen the weights in registers. More share a widened copy of the panel.
constexpr int kMxfp4Rows = kTileRows < 4 ? kTileRows : 4;

// The scale bytes under which every value is finite, and is a bf16 value or flushed to zero. Others, which stand for
// less than 2^-126 or more than 2^125, are taken as the nearest of these.
constexpr uint32_t kLeastScale = 1, kGreatestScale = 252;

// The bf16 bits of a code's value under the greatest scale. The value is 0, 1/2, 1, 1 1/2, 2, 3, 4 or 6, with bit 3 for
// the sign. Zero is always -0, the least 16-bit integer, so a subtraction that saturates leaves it alone.
constexpr int mxfp4_value(int code) {
  const int magnitude = code & 7;
  return magnitude ? (code & 8) << 12 | (((kGreatestScale - 1) << 7) + (magnitude > 1 ? magnitude << 6 : 0)) : 0x8000;
}
constexpr int mxfp4_upper_byte(int code) { return mxfp4_value(code) >> 8; }

// What kLanes outputs' scales take off those bits, for a pair of bf16.
KVBATON_INLINE Shorts mxfp4_decrements(const uint8_t* scales) {
  Words bytes = (Words)load_bytes(scales);
  bytes = bytes < kLeastScale ? kLeastScale : bytes;
  bytes = kGreatestScale - (bytes > kGreatestScale ? kGreatestScale : bytes);
  return (Shorts)(bytes << 7 | bytes << 23);
}

// A word has four pairs of codes, one in each byte. This trades two of its nibbles for two others, which leaves the
// even codes in the lower half and the odd ones in the upper, both in the order 0, 2, 1, 3.
KVBATON_INLINE Shorts split_pairs(Words codes) {
  const Words difference = (codes ^ codes >> 12) & 0xf0f0;
  return (Shorts)(codes ^ difference ^ difference << 12);
}

// One of those four pairs, as bf16.
KVBATON_INLINE Words widen_pair(Shorts split, int pair, Shorts decrements) {
  const Shorts codes = split >> (pair % 2 * 8 + pair / 2 * 4);
#if defined(__AVX512F__)
  // The instruction looks at five bits, so the table has each value twice.
  constexpr Shorts kValues = []<int... i>(Lanes<i...>) {
    return Shorts{uint16_t(mxfp4_value(i % 16))...};
  }(std::make_integer_sequence<int, 32>());
  return (Words)_mm512_subs_epi16(_mm512_permutexvar_epi16((__m512i)codes, (__m512i)kValues), (__m512i)decrements);
#elif defined(__AVX2__)
  const Bytes index = (Bytes)(codes & 15);
  const Shorts values =
      (Shorts)look_up(kTable<mxfp4_upper_byte>, index) << 8 | (Shorts)look_up(kTable<mxfp4_value>, index);
  return (Words)_mm256_subs_epi16((__m256i)values, (__m256i)decrements);
#else
  const Shorts magnitude = codes & 7;
  const Shorts values = ((codes & 8) << 12) + uint16_t(mxfp4_value(1)) + (magnitude == 1 ? Shorts{} : magnitude << 6);
  return (Words)(magnitude == 0 ? Shorts{} + uint16_t(mxfp4_value(0)) : values - decrements);
#endif
}

// Calls use(pair, vector, weights) for `vectors` of columns from `column` on, in the order of the pairs. Columns past
// the panel's own are those of the next.
template <int vectors, class Use>
KVBATON_INLINE void each_mxfp4_pair(const Panel& panel, Size column, Use use) {
  const Size blocks = 2 * panel.pairs / kMxfp4Block;
  const uint32_t* codes = static_cast<const uint32_t*>(panel.values) + column / kPanel * blocks * kMxfp4Words * kPanel;
  const uint8_t* scales = static_cast<const uint8_t*>(panel.scales) + column / kPanel * blocks * kPanel;
  codes += column % kPanel, scales += column % kPanel;
  const Size ahead = round_up(vectors * kLanes, kPanel) * blocks;  // the same place in the panels that come next
  // Where a vector begins, in a plane with so many rows to a panel.
  auto place = [](int v, Size rows) { return v * kLanes / kPanel * rows * kPanel + v * kLanes % kPanel; };
  for (Size pair = 0; pair < panel.pairs; scales += kPanel) {
    Shorts decrements[vectors];
    KVBATON_UNROLL for (int v = 0; v < vectors; ++v) {
      if (v * kLanes % kPanel == 0) __builtin_prefetch(scales + place(v, blocks) + ahead, 0, 2);
      decrements[v] = mxfp4_decrements(scales + place(v, blocks));
    }
    for (Size word = 0; word < kMxfp4Words; ++word, codes += kPanel, pair += 4) {
      Shorts split[vectors];
      KVBATON_UNROLL for (int v = 0; v < vectors; ++v) {
        const uint32_t* own = codes + place(v, blocks * kMxfp4Words);
        if (v * kLanes % 16 == 0) __builtin_prefetch(own + ahead * kMxfp4Words, 0, 2);
        split[v] = split_pairs(load<Words>(own));
      }
      KVBATON_UNROLL for (int i = 0; i < 4; ++i) {
        KVBATON_UNROLL for (int v = 0; v < vectors; ++v) use(pair + i, v, widen_pair(split[v], i, decrements[v]));
      }
    }
  }
}

void widen_mxfp4(const Panel given, bf16* widened) {
  each_mxfp4_pair<kPanel / kLanes>(
      given, 0, [&](Size pair, int v, Words weights) { store(widened + 2 * (pair * kPanel + v * kLanes), weights); });
}

// out[count][panels * kPanel] = x * that many panels
template <int panels = 1, int rows = kMxfp4Rows>
void multiply_mxfp4(Size count, const Operand* x, Size stride, const Panel panel, float* out) {
  if constexpr (rows > 1) {
    if (count < rows) return multiply_mxfp4<panels, rows - 1>(count, x, stride, panel, out);
  }
  constexpr int kVectors = 2 * panels, kWidth = panels * kPanel;
  for (Size column = 0; column < kWidth; column += kVectors * kLanes) {
    Floats sums[rows][kVectors] = {};
    each_mxfp4_pair<kVectors>(panel, column, [&](Size pair, int v, Words weights) __attribute__((always_inline)) {
      KVBATON_UNROLL for (int r = 0; r < rows; ++r) sums[r][v] = dot(sums[r][v], weights, x + r * stride + 2 * pair);
    });
    KVBATON_UNROLL for (int r = 0; r < rows; ++r) {
      KVBATON_UNROLL for (int v = 0; v < kVectors; ++v) store(out + r * kWidth + column + v * kLanes, sums[r][v]);
    }
  }
}

}  // namespace
}  // namespace kvbaton
