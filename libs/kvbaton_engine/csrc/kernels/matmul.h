// Rows times a packed panel. Each output is one chain of additions along the inputs, so no tiling can change it.
// An FP8 panel has a chain for each block of inputs. Those are scaled, and then added in order.
#pragma once

#include "fp8.h"
#include "simd.h"

namespace kvbaton {
namespace {

constexpr Size kStreamAhead = 4096;  // bytes; enough to cover the latency of memory

// sums[rows][kPanel] = x[rows][2 * pairs] * panel, or += if `resume`.
struct Tile {
  const bf16* x;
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

KVBATON_INLINE void load_weights(const bf16* from, Words (&weights)[kTileVectors]) {
  KVBATON_UNROLL for (int v = 0; v < kTileVectors; ++v) weights[v] = load_once(from + 2 * v * kLanes);
}

KVBATON_INLINE void load_weights(const fp8* from, Words (&weights)[kTileVectors]) {
  KVBATON_UNROLL for (int v = 0; v < kTileVectors; v += 2) {
    const Widened both = widen(from + 2 * v * kLanes);
    weights[v] = both.first, weights[v + 1] = both.second;
  }
}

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
    // One pointer serves three rows, as there are too few registers for one each.
    constexpr int kPointers = (rows + 2) / 3;
    const Size stride = tile.x_stride, step = tile.ahead_step;
    const bf16* x[kPointers];
    KVBATON_UNROLL for (int i = 0; i < kPointers; ++i) x[i] = tile.x + 3 * i * stride;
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
        Words pair = Words{} + load<uint32_t>(x[r / 3] + r % 3 * stride);
        KVBATON_UNROLL for (int v = 0; v < kTileVectors; ++v) sums[r][v] = dot(sums[r][v], weights[v], pair);
      }
      KVBATON_UNROLL for (int i = 0; i < kPointers; ++i) {
        x[i] += 2;
        asm("" : "+r"(x[i]));  // or the compiler derives a pointer for each row after all
      }
    }
    KVBATON_UNROLL for (int r = 0; r < rows; ++r) {
      KVBATON_UNROLL for (int v = 0; v < kTileVectors; ++v) store(out + r * tile.sums_stride + v * kLanes, sums[r][v]);
    }
  }
}

template <bool prefetch, class Element = bf16, int most = kTileRows>
KVBATON_INLINE void multiply_tile(Size rows, const Tile& tile) {
  if (rows == most) return multiply_rows<most, prefetch, Element>(tile);
  if constexpr (most > 1) multiply_tile<prefetch, Element, most - 1>(rows, tile);
}

// The same as `multiply_tile`, for an FP8 panel or its widened copy.
template <class Element>
void multiply_blocks(Size rows, const Tile& whole, const float* scales, Size block_pairs) {
  alignas(64) float sums[kTileRows][kPanel];
  __builtin_memset(whole.sums, 0, rows * sizeof sums[0]);
  Tile block = whole;
  block.sums = sums[0];
  for (Size pair = 0; pair < whole.pairs; pair += block_pairs, scales += kPanel) {
    block.x = whole.x + 2 * pair;
    block.panel = static_cast<const Element*>(whole.panel) + 2 * pair * kPanel;
    block.pairs = lesser(block_pairs, whole.pairs - pair);
    block.ahead = whole.ahead + pair * whole.ahead_step;
    multiply_tile<true, Element>(rows, block);
    for (Size r = 0; r < rows; ++r) {
      float* total = whole.sums + r * kPanel;
      for (Size i = 0; i < kPanel; i += kLanes)
        store(total + i, load(total + i) + load(sums[r] + i) * load(scales + i));
    }
  }
}

KVBATON_INLINE Floats silu(Floats x) {
  Floats decay = exp_nonpositive((Floats)((Words)x | 0x80000000));
  return (x < 0.f ? x * decay : x) / (decay + 1.f);
}

KVBATON_INLINE void finish_row(const PanelProduct& p, Size row, const float* sums) {
  auto biased = [&](Size i) { return p.bias ? load(sums + i) + load(p.bias + i) : load(sums + i); };
  const Size at = row * p.out_stride;
  if (p.gated) {
    for (Size i = 0; i < kPanel / 2; i += kLanes)
      store_bf16(p.gated + at + i, silu(biased(i)) * biased(kPanel / 2 + i));
  } else {
    for (Size i = 0; i < kPanel; i += kLanes) {
      store(p.out + at + i, p.residual ? biased(i) + load(p.residual + at + i) : biased(i));
    }
  }
}

void multiply(const PanelProduct& product) {
  const PanelProduct p = product;  // a copy, which the stores below cannot alias
  alignas(64) float sums[kTileRows][kPanel];
  const Size tiles = (p.rows + kTileRows - 1) / kTileRows;
  const Size pair_bytes = 2 * kPanel * (p.scales ? sizeof(fp8) : sizeof(bf16));
  // A lone tile streams its panel. Several find theirs in the cache, and share out the fetching of the next.
  Tile tile{
      .x = p.x, .x_stride = p.x_stride, .panel = p.panel, .pairs = p.pairs, .sums = sums[0], .sums_stride = kPanel};
  tile.ahead = static_cast<const char*>(p.panel) + (tiles == 1 ? kStreamAhead : p.pairs * pair_bytes);
  tile.ahead_step = (pair_bytes + tiles - 1) / tiles;
  // They also share the widening, which a lone tile does in its registers.
  if (p.scales && tiles > 1) {
    const fp8* codes = static_cast<const fp8*>(p.panel);
    for (Size i = 0; i < 2 * p.pairs * kPanel; i += kWide) store(p.widened + i, widen(codes + i));
    tile.panel = p.widened;
  }
  for (Size row = 0, left = tiles; left; --left) {
    const Size rows = (p.rows - row + left - 1) / left;
    tile.x = p.x + row * p.x_stride;
    if (p.scales) {
      (tiles == 1 ? multiply_blocks<fp8> : multiply_blocks<bf16>)(rows, tile, p.scales, p.block_pairs);
    } else {
      multiply_tile<true>(rows, tile);
    }
    for (Size r = 0; r < rows; ++r) finish_row(p, row + r, sums[r]);
    row += rows;
    tile.ahead += p.pairs * tile.ahead_step;
  }
}

}  // namespace
}  // namespace kvbaton
