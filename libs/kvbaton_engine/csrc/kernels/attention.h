// Causal attention over paged KV, the same for prefill, decode and verification.
//
// Keys and values are repacked as panels, so both products are the matmul's chains: along the head for a score, and
// along the positions for an output. A row's result takes in no position after its own, not even times zero.
#pragma once

#include "matmul.h"
#include "rows.h"

namespace kvbaton {
namespace {

// Where each of `count` positions from `start` lies, relative to the head's place in block 0.
void locate(const AttentionTile& t, Size start, Size count, Size* offsets) {
  Size block = start / t.tokens_per_block, slot = start % t.tokens_per_block;
  for (Size i = 0; i < count; ++block, slot = 0) {
    const Size base = t.blocks[block] * t.block_stride;
    for (; slot < t.tokens_per_block && i < count; ++slot) offsets[i++] = base + slot * t.head_dim;
  }
}

// Blocks are scattered and a head's part of one is small, so the processor's own prefetcher comes too late.
KVBATON_INLINE void prefetch_head(const bf16* head, Size head_dim) {
  for (Size i = 0; i < head_dim; i += 32) __builtin_prefetch(head + i, 0, 2);
}

// Packs kLanes keys as columns of a panel: [pair of dimensions][position][2].
KVBATON_INLINE void pack_keys(const bf16* keys, const Size* offsets, Size head_dim, bf16* panel) {
  for (Size d = 0; d < head_dim; d += 2 * kLanes) {
    Words rows[kLanes];
    if (d + 2 * kLanes <= head_dim) {
      KVBATON_UNROLL for (int i = 0; i < kLanes; ++i) rows[i] = load<Words>(keys + offsets[i] + d);
    } else {
      KVBATON_UNROLL for (int i = 0; i < kLanes; ++i) {
        Words half{};
        __builtin_memcpy(&half, keys + offsets[i] + d, sizeof half / 2);
        rows[i] = half;
      }
    }
    transpose(rows);
    KVBATON_UNROLL for (int i = 0; i < kLanes; ++i) store(panel + (d + 2 * i) * kPanel, rows[i]);
  }
}

// Packs two positions' values into each panel of dimensions: [panel][pair of positions][dimension][2].
KVBATON_INLINE void pack_values(const bf16* even, const bf16* odd, Size head_dim, bf16* pair) {
  for (Size d = 0; d < head_dim; d += kLanes) {
    store(pair + d / kPanel * kPanel * kStretch + d % kPanel * 2, load_halves(even + d) | load_halves(odd + d) << 16);
  }
}

// Turns a row's scores into bf16 weights, and rescales what earlier stretches gathered to the new peak.
KVBATON_INLINE void weigh(const AttentionScratch& s, Size row, Size visible, Size width, float scale) {
  float *scores = s.scores + row * kStretch, *out = s.out + row * width;
  bf16* weights = s.weights + row * kStretch;
  const Size size = round_up(visible, kSumLanes);
  for (Size i = visible; i < size; ++i) scores[i] = -kInfinity;
  const float before = s.peaks[row], here = peak(scores, size), top = here > before ? here : before;
  s.peaks[row] = top;

  const Floats decay = exp_nonpositive(splat((before - top) * scale));
  for (Size d = 0; d < width; d += kLanes) store(out + d, load(out + d) * decay);
  Sum total = load<Sum>(s.totals + row * kSumLanes);
  for (Floats& part : total.parts) part *= decay;
  total.add(size, [&](Size i) { return store_bf16(weights + i, exp_nonpositive((load(scores + i) - top) * scale)); });
  store(s.totals + row * kSumLanes, total);
}

// Continues one row's chains from `pair` to its last visible position, which may be the first of a pair.
KVBATON_INLINE void gather_rest(const bf16* weights, const bf16* panel, Size pair, Size visible, float* out) {
  for (; 2 * pair < visible; ++pair) {
    const uint32_t mask = 2 * pair + 1 < visible ? 0xffffffff : 0xffff;
    const Words weight = Words{} + load<uint32_t>(weights + 2 * pair);
    for (Size d = 0; d < kPanel; d += kLanes) {
      store(out + d, dot(load(out + d), load<Words>(panel + (pair * kPanel + d) * 2) & mask, weight));
    }
  }
}

void attend(const AttentionTile& tile, const AttentionScratch& scratch) {
  const AttentionTile t = tile;  // copies, which the stores below cannot alias
  const AttentionScratch s = scratch;
  const Size rows = t.tokens * t.group, width = round_up(t.head_dim, kPanel), end = t.position + t.tokens;
  const float scale = 1.f / __builtin_sqrtf(float(t.head_dim));
  auto place = [&](Size row) { return row / t.group * t.stride + row % t.group * t.head_dim; };

  for (Size row = 0; row < rows; ++row) {
    __builtin_memcpy(s.queries + row * width, t.queries + place(row), t.head_dim * sizeof(bf16));
    s.peaks[row] = -kInfinity;
  }
  __builtin_memset(s.out, 0, rows * width * sizeof(float));
  __builtin_memset(s.totals, 0, rows * kSumLanes * sizeof(float));

  for (Size start = 0; start < end; start += kStretch) {
    const Size count = lesser(kStretch, end - start);
    const Size first_row = start > t.position ? (start - t.position) * t.group : 0;
    auto visible = [&](Size row) { return lesser(kStretch, t.position + row / t.group + 1 - start); };

    // The last position stands in for those past the end, whose memory may hold anything or not exist.
    Size offsets[kStretch + kPanel];
    const Size known = lesser(kStretch + kPanel, end - start);
    locate(t, start, known, offsets);
    for (Size i = known; i < round_up(count, kPanel) + kPanel; ++i) offsets[i] = offsets[known - 1];

    for (Size at = 0; at < count; at += kPanel) {
      for (Size i = at; i < at + kPanel; i += kLanes) {
        for (Size j = i; j < i + kLanes; ++j) {
          prefetch_head(t.keys + offsets[j + kPanel], t.head_dim);
          prefetch_head(t.values + offsets[j], t.head_dim);
        }
        pack_keys(t.keys, offsets + i, t.head_dim, s.panels + 2 * (i - at));
      }
      for (Size row = first_row; row < rows; row += kTileRows) {
        multiply_tile<false>(lesser(kTileRows, rows - row), {s.queries + row * width, width, s.panels, t.head_dim / 2,
                                                             s.scores + row * kStretch + at, kStretch});
      }
    }

    for (Size row = first_row; row < rows; ++row) weigh(s, row, visible(row), width, scale);

    for (Size i = 0; i < count; i += 2) {
      pack_values(t.values + offsets[i], t.values + offsets[i + 1], t.head_dim, s.panels + i * kPanel);
    }
    for (Size d = 0; d < width; d += kPanel) {
      const bf16* panel = s.panels + d * kStretch;
      for (Size row = first_row; row < rows; row += kTileRows) {
        const Size height = lesser(kTileRows, rows - row), shared_pairs = visible(row) / 2;
        multiply_tile<false>(
            height, {s.weights + row * kStretch, kStretch, panel, shared_pairs, s.out + row * width + d, width, true});
        if (2 * shared_pairs == kStretch) continue;
        for (Size r = row; r < row + height; ++r) {
          gather_rest(s.weights + r * kStretch, panel, shared_pairs, visible(r), s.out + r * width + d);
        }
      }
    }
  }

  for (Size row = 0; row < rows; ++row) {
    const float share = 1.f / load<Sum>(s.totals + row * kSumLanes).total();
    bf16* out = t.out + place(row);
    for (Size d = 0; d < t.head_dim; d += kLanes) store_bf16(out + d, load(s.out + row * width + d) * share);
  }
}

}  // namespace
}  // namespace kvbaton
