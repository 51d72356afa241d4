// The innermost loop of every product: a few rows times one panel, with the sums in registers.
#pragma once

#include "fp8.h"
#include "simd.h"

namespace kvbaton {
namespace {

// sums[rows][kPanel] = x[rows][2 * pairs] * panel, or += if `resume`.
struct Tile {
  const Operand* x;
  Size x_stride;
  const void* panel;
  Size pairs;
  float* sums;
  Size sums_stride;
  bool resume = false;
  // Prefetched meanwhile, at `ahead_step` bytes for each pair.
  const char* ahead = nullptr;
  Size ahead_step = 0;
};

template <int vectors>
KVBATON_INLINE void load_weights(const bf16* from, Words (&weights)[vectors]) {
  KVBATON_UNROLL for (int v = 0; v < vectors; ++v) weights[v] = load_once(from + 2 * v * kLanes);
}

template <int vectors>
KVBATON_INLINE void load_weights(const fp8* from, Words (&weights)[vectors]) {
  KVBATON_UNROLL for (int v = 0; v < vectors; v += 2) {
    const Widened both = widen(from + 2 * v * kLanes);
    weights[v] = both.first, weights[v + 1] = both.second;
  }
}

// Where each of a tile's rows has got to. One pointer serves three rows, as there are too few registers for one each.
template <int rows>
struct RowPointers {
  static constexpr int kCount = (rows + 2) / 3;
  const Operand* pointers[kCount];
  const Size stride;

  KVBATON_INLINE RowPointers(const Operand* x, Size stride) : stride(stride) {
    KVBATON_UNROLL for (int i = 0; i < kCount; ++i) pointers[i] = x + 3 * i * stride;
  }
  KVBATON_INLINE const Operand* operator[](int row) const { return pointers[row / 3] + row % 3 * stride; }
  KVBATON_INLINE void next_pair() {
    KVBATON_UNROLL for (int i = 0; i < kCount; ++i) {
      pointers[i] += 2;
      asm("" : "+r"(pointers[i]));  // or the compiler derives a pointer for each row after all
    }
  }
};

#if defined(__AVX512BF16__)

template <int rows, bool prefetch, class Element>
void multiply_rows(const Tile& tile) {
  for (Size column = 0; column < kPanel; column += kTileVectors * kLanes) {
    Floats sums[rows][kTileVectors];
    float* out = tile.sums + column;
    KVBATON_UNROLL for (int r = 0; r < rows; ++r) {
      KVBATON_UNROLL for (int v = 0; v < kTileVectors; ++v) {
        sums[r][v] = tile.resume ? load(out + r * tile.sums_stride + v * kLanes) : Floats{};
      }
    }
    RowPointers<rows> x(tile.x, tile.x_stride);
    const Size step = tile.ahead_step;
    const char* ahead = tile.ahead;
    const Element* panel = static_cast<const Element*>(tile.panel) + 2 * column;
    for (const Element* end = panel + tile.pairs * 2 * kPanel; panel != end; panel += 2 * kPanel) {
      if (prefetch) {
        __builtin_prefetch(ahead, 0, 2);
        if (sizeof(Element) > 1) __builtin_prefetch(ahead + 64, 0, 2);
        ahead += step;
      }
      Words weights[kTileVectors];
      load_weights(panel, weights);
      KVBATON_UNROLL for (int r = 0; r < rows; ++r) {
        KVBATON_UNROLL for (int v = 0; v < kTileVectors; ++v) sums[r][v] = dot(sums[r][v], weights[v], x[r]);
      }
      x.next_pair();
    }
    KVBATON_UNROLL for (int r = 0; r < rows; ++r) {
      KVBATON_UNROLL for (int v = 0; v < kTileVectors; ++v) store(out + r * tile.sums_stride + v * kLanes, sums[r][v]);
    }
  }
}

#else

// A panel's columns take several sweeps. Each covers only this many pairs, so that memory is read at an even rate.
constexpr Size kSweepPairs = 64;

// A full tile needs every register, which it does not get when inlined.
template <int rows, bool prefetch, class Element>
__attribute__((noinline)) void multiply_rows(const Tile& given) {
  const Tile tile = given;  // a copy, which the stores below cannot alias
  // Few rows take more columns, to have enough independent sums.
  constexpr int kVectors = rows <= 2 && 4 * kLanes <= kPanel ? 4 : kTileVectors;
  constexpr int kSweeps = kPanel / (kVectors * kLanes);
  for (Size first = 0; first < tile.pairs; first += kSweepPairs) {
    const Size count = lesser(kSweepPairs, tile.pairs - first);
    const char* ahead = tile.ahead + first * tile.ahead_step;
    const Size step = (tile.ahead_step + kSweeps - 1) / kSweeps;
    for (Size column = 0; column < kPanel; column += kVectors * kLanes) {
      Floats sums[rows][kVectors];
      float* out = tile.sums + column;
      KVBATON_UNROLL for (int r = 0; r < rows; ++r) {
        KVBATON_UNROLL for (int v = 0; v < kVectors; ++v) {
          sums[r][v] = first || tile.resume ? load(out + r * tile.sums_stride + v * kLanes) : Floats{};
        }
      }
      const Element* panel = static_cast<const Element*>(tile.panel) + 2 * (first * kPanel + column);
      RowPointers<rows> x(tile.x + 2 * first, tile.x_stride);
      for (const Element* end = panel + count * 2 * kPanel; panel != end; panel += 2 * kPanel, x.next_pair()) {
        if (prefetch) {
          __builtin_prefetch(ahead, 0, 2);
          if (sizeof(Element) > kSweeps) __builtin_prefetch(ahead + 64, 0, 2);
          ahead += step;
        }
        KVBATON_UNROLL for (int half = 0; half < 2; ++half) {
          if (sizeof(Element) > 1) asm volatile("" : "+r"(panel));  // loads them again, for want of registers
          Words weights[kVectors];
          load_weights(panel, weights);
          KVBATON_UNROLL for (int r = 0; r < rows; ++r) {
            const Floats factor = splat(x[r][1 - half]);
            KVBATON_UNROLL for (int v = 0; v < kVectors; ++v) {
              sums[r][v] = fused(sums[r][v], half ? even(weights[v]) : odd(weights[v]), factor);
            }
          }
        }
      }
      KVBATON_UNROLL for (int r = 0; r < rows; ++r) {
        KVBATON_UNROLL for (int v = 0; v < kVectors; ++v) store(out + r * tile.sums_stride + v * kLanes, sums[r][v]);
      }
    }
  }
}

#endif

template <bool prefetch, class Element = bf16, int most = kTileRows>
KVBATON_INLINE void multiply_tile(Size rows, const Tile& tile) {
  if (rows == most) return multiply_rows<most, prefetch, Element>(tile);
  if constexpr (most > 1) multiply_tile<prefetch, Element, most - 1>(rows, tile);
}

}  // namespace
}  // namespace kvbaton
