// Rows times a packed panel. Each output is one chain of additions along the inputs, so no tiling can change it.
// An FP8 or integer panel has a sum for each block of inputs. Those are scaled, and then added in order.
#pragma once

#include "activations.h"
#include "integer_tile.h"
#include "mxfp4.h"
#include "tile.h"

namespace kvbaton {
namespace {

// Bytes that prefetching is ahead: enough to cover the latency of memory.
constexpr Size kStreamAhead = 8192, kCodesAhead = 4096;

// A tile of a few rows only waits for memory. AMD's own prefetcher then streams faster with no hints in its way.
KVBATON_INLINE bool streams_best_unaided([[maybe_unused]] Size rows) {
#if defined(__x86_64__)
  return rows < kTileRows / 2 && __builtin_cpu_is("amd");
#else
  return false;
#endif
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

KVBATON_INLINE void finish_row(const PanelProduct& p, Size row, const float* sums) {
  auto biased = [&](Size i) { return p.bias ? load(sums + i) + load(p.bias + i) : load(sums + i); };
  const Size at = row * p.out_stride;
  if (p.gated) {
    for (Size i = 0; i < kPanel / 2; i += kLanes)
      store_bf16(p.gated + at + i, gated(p.activation, biased(i), biased(kPanel / 2 + i)));
  } else if (p.rounded) {
    for (Size i = p.first_column; i < p.end_column; i += kLanes)
      store_bf16(p.rounded + at + i - p.first_column, biased(i));
  } else {
    for (Size i = 0; i < kPanel; i += kLanes) {
      const Floats scaled = biased(i) * p.factor;
      store(p.out + at + i, p.residual ? scaled + load(p.residual + at + i) : scaled);
    }
  }
}

Operands prepare_rows(const Rows& rows, void* room) {
  if (sizeof(Operand) == sizeof(bf16)) return {rows.x, rows.stride, rows.count};
  const Size size = round_up(2 * rows.pairs, kSumLanes),
             stride = round_up(size, kPanel) + 16;  // an odd number of cache lines
  const bf16* from = rows.x;
  Operand* to = static_cast<Operand*>(room);
  for (Size left = rows.count; left; --left, from += rows.stride, to += stride) {
    for (Size i = 0; i < size; i += kLanes) to_operands(from + i, to + i);
  }
  return {room, stride, rows.count};
}

KVBATON_INLINE void multiply_floats(const PanelProduct& p) {
  const Panel& panel = p.panel;
  alignas(64) float sums[kTileRows][kPanel];
  const Size tiles = (p.rows.count + kTileRows - 1) / kTileRows;
  const bool in_fp8 = panel.format == WeightFormat::kFp8;
  const bool in_mxfp4 = panel.format == WeightFormat::kMxfp4;
  const Size pair_bytes = in_mxfp4 ? kPanel : 2 * kPanel * (in_fp8 ? sizeof(fp8) : sizeof(bf16));
  // With one tile, the panel streams from memory. With several, it is already in the cache, and each tile prefetches
  // a part of the next panel.
  const Operand* const x = static_cast<const Operand*>(p.rows.x);
  Tile tile{.x = x,
            .x_stride = p.rows.stride,
            .panel = panel.values,
            .pairs = panel.pairs,
            .sums = sums[0],
            .sums_stride = kPanel};
  tile.ahead = static_cast<const char*>(panel.values) + (tiles == 1 ? kStreamAhead : panel.pairs * pair_bytes);
  tile.ahead_step = (pair_bytes + tiles - 1) / tiles;
  // Several tiles share one widened copy of an FP8 panel. A single tile widens it in registers.
  if (in_fp8 && tiles > 1) {
    const fp8* codes = static_cast<const fp8*>(panel.values);
    for (Size i = 0; i < 2 * panel.pairs * kPanel; i += kWide) store(p.widened + i, widen(codes + i));
    tile.panel = p.widened;
  }
  const bool widens_mxfp4_once = in_mxfp4 && p.rows.count > kMxfp4Rows;
  if (widens_mxfp4_once) {
    widen_mxfp4(panel, p.widened);
    tile.panel = p.widened;
  }
  for (Size row = 0, left = tiles; left; --left) {
    const Size rows = (p.rows.count - row + left - 1) / left;
    tile.x = x + row * p.rows.stride;
    if (in_fp8) {
      (tiles == 1 ? multiply_blocks<fp8> : multiply_blocks<bf16>)(rows, tile, static_cast<const float*>(panel.scales),
                                                                  panel.block_pairs);
    } else if (in_mxfp4 && !widens_mxfp4_once) {
      multiply_mxfp4(rows, tile.x, tile.x_stride, panel, sums[0]);
    } else if (streams_best_unaided(p.rows.count)) {
      multiply_tile<false>(rows, tile);
    } else {
      multiply_tile<true>(rows, tile);
    }
    for (Size r = 0; r < rows; ++r) finish_row(p, row + r, sums[r]);
    row += rows;
    tile.ahead += panel.pairs * tile.ahead_step;
  }
}

template <int bits>
KVBATON_INLINE void multiply_integers(const PanelProduct& p) {
  alignas(64) float sums[kIntegerRows][kPanel];
  const IntegerRows& x = p.integer_rows;
  const Size tiles = (x.count + kIntegerRows - 1) / kIntegerRows, bytes = 2 * p.panel.pairs * kPanel * bits / 8;
  // It prefetches as `multiply_floats` does.
  const char* ahead = static_cast<const char*>(p.panel.values) + (tiles == 1 ? kCodesAhead : bytes);
  const Size step = (64 + tiles - 1) / tiles;
  for (Size row = 0, left = tiles; left; --left, ahead += bytes / 64 * step) {
    const Size rows = (x.count - row + left - 1) / left;
    multiply_integer_tile<bits>(rows,
                                {x.x + row * kRun, x.scales + row, x.stride, x.count, p.panel, sums[0], ahead, step});
    for (Size r = 0; r < rows; ++r) finish_row(p, row + r, sums[r]);
    row += rows;
  }
}

__attribute__((noinline)) void multiply(const PanelProduct& product) {
  const PanelProduct p = product;  // a copy, which the stores cannot alias
  if (p.panel.format == WeightFormat::kInt8) return multiply_integers<8>(p);
  if (p.panel.format == WeightFormat::kInt4) return multiply_integers<4>(p);
  multiply_floats(p);
}

// One row and one panel of MXFP4 are too few sums at once: each addition would wait for the one before.
void multiply_two(const PanelProduct& first, const PanelProduct& second) {
  if (first.panel.format != WeightFormat::kMxfp4 || first.rows.count > 1) return multiply(first), multiply(second);
  alignas(64) float sums[2 * kPanel];
  multiply_mxfp4<2, 1>(1, static_cast<const Operand*>(first.rows.x), 0, first.panel, sums);
  finish_row(first, 0, sums);
  finish_row(second, 0, sums + kPanel);
}

}  // namespace
}  // namespace kvbaton
