// The innermost loop of a product with integer weights. weights/integer.py defines its arithmetic.
#pragma once

#include "byte_dot.h"

namespace kvbaton {
namespace {

constexpr Size kScalesAhead = 16;  // blocks, for prefetching

// sums[rows][kPanel] = x * panel
struct IntegerTile {
  const int8_t* x;  // the first row's first run; see IntegerRows
  const BlockScale* x_scales;
  Size x_stride, x_count;
  const Panel& panel;
  float* sums;
  // Prefetched meanwhile, at `ahead_step` bytes for each cache line of codes.
  const char* ahead;
  Size ahead_step;
};

KVBATON_INLINE Floats load_scales(const Panel& panel, Size at) {
  return panel.bf16_scales ? load_bf16(static_cast<const bf16*>(panel.scales) + at)
                           : load(static_cast<const float*>(panel.scales) + at);
}

// Adds one run of inputs to the sums of some of a panel's columns.
template <int bits, int rows>
KVBATON_INLINE void add_run(ByteDot<bits> (&dots)[rows][kTileVectors], const int8_t* x, const uint32_t* codes,
                            const char*& ahead, Size ahead_step) {
  constexpr int kFours = 8 / bits;  // in one word of codes
  KVBATON_UNROLL for (int four = 0; four < kRun / 4; ++four) {
    Words weights[kTileVectors];
    KVBATON_UNROLL for (int v = 0; v < kTileVectors; ++v) {
      if (four % kFours == 0 && v * kLanes % 16 == 0) __builtin_prefetch(ahead += ahead_step, 0, 2);
      weights[v] = load<Words>(codes + four / kFours * kPanel + v * kLanes);
      if (bits == 4) weights[v] = weights[v] >> four % 2 * 4 & 0x0f0f0f0f;
    }
    KVBATON_UNROLL for (int r = 0; r < rows; ++r) {
      const Words activations = Words{} + load<uint32_t>(x + r * kRun + 4 * four);
      KVBATON_UNROLL for (int v = 0; v < kTileVectors; ++v) dots[r][v].add(weights[v], activations);
    }
    if (rows > 2) asm volatile("" ::: "memory");  // or GCC loads far ahead, and spills
  }
  KVBATON_UNROLL for (int r = 0; r < rows; ++r) {
    KVBATON_UNROLL for (int v = 0; v < kTileVectors; ++v) dots[r][v].carry();
  }
}

// `plain` is the layout of weights that were converted at load: a bf16 scale for each run, and no zero points.
template <int bits, bool plain, int rows>
__attribute__((noinline)) void multiply_integer_rows(const IntegerTile& given) {
  constexpr Size kRunWords = kRun * bits / 32 * kPanel;
  constexpr int kVectors = kPanel / kLanes;
  const IntegerTile t = given;  // copies, which the stores below cannot alias
  Panel panel = given.panel;
  if (plain) panel.block_pairs = kRun / 2, panel.bf16_scales = true, panel.zeros = nullptr;
  const Size runs = 2 * panel.pairs / kRun, block_runs = 2 * panel.block_pairs / kRun;
  const char* ahead = t.ahead;
  Floats totals[rows][kVectors] = {};
  for (Size block = 0, first = 0; first < runs; ++block, first += block_runs) {
    const BlockScale* x_scales = t.x_scales + block * t.x_count;
    if (plain) __builtin_prefetch(static_cast<const bf16*>(panel.scales) + (block + kScalesAhead) * kPanel, 0, 2);
    KVBATON_UNROLL for (int vector = 0; vector < kVectors; vector += kTileVectors) {
      const Size column = vector * kLanes, at = block * kPanel + column;
      // The sum of a * (code - zero) is that of a * (code - bias), plus (bias - zero) times that of a.
      ByteDot<bits> dots[rows][kTileVectors];
      KVBATON_UNROLL for (int v = 0; v < kTileVectors; ++v) {
        const Ints zeros = panel.zeros ? load_bytes(panel.zeros + at + v * kLanes) : Ints{} + (1 << (bits - 1));
        KVBATON_UNROLL for (int r = 0; r < rows; ++r) dots[r][v].sum = (ByteDot<bits>::kBias - zeros) * x_scales[r].sum;
      }
      const uint32_t* codes = static_cast<const uint32_t*>(panel.values) + first * kRunWords + column;
      const int8_t* x = t.x + first * t.x_stride;
      Size left = plain ? 1 : lesser(block_runs, runs - first);
      do {
        add_run(dots, x, codes, ahead, t.ahead_step);
        x += t.x_stride, codes += kRunWords;
      } while (--left);
      KVBATON_UNROLL for (int v = 0; v < kTileVectors; ++v) {
        const Floats scales = load_scales(panel, at + v * kLanes);
        KVBATON_UNROLL for (int r = 0; r < rows; ++r) {
          totals[r][vector + v] += __builtin_convertvector(dots[r][v].sum, Floats) * (scales * x_scales[r].step);
        }
      }
    }
  }
  KVBATON_UNROLL for (int r = 0; r < rows; ++r) {
    KVBATON_UNROLL for (int v = 0; v < kVectors; ++v) store(t.sums + r * kPanel + v * kLanes, totals[r][v]);
  }
}

template <int bits, int most = kIntegerRows>
KVBATON_INLINE void multiply_integer_tile(Size rows, const IntegerTile& tile) {
  if (rows == most) {
    const bool plain = tile.panel.block_pairs == kRun / 2 && tile.panel.bf16_scales && !tile.panel.zeros;
    return plain ? multiply_integer_rows<bits, true, most>(tile) : multiply_integer_rows<bits, false, most>(tile);
  }
  if constexpr (most > 1) multiply_integer_tile<bits, most - 1>(rows, tile);
}

}  // namespace
}  // namespace kvbaton
