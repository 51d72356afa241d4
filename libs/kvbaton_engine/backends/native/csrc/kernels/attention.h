// Causal attention over paged KV, the same for prefill, decode and verification.
//
// Keys and values are repacked as panels, so both products are the matmul's chains: along the head for a score, and
// along the positions for an output. A row's result takes in no position after its own, not even times zero.
// FP8 is widened as it is packed. Its scales join the two factors that the scores and the outputs have anyway.
#pragma once

#include "matmul.h"
#include "rows.h"

namespace kvbaton {
namespace {

// How many keys or values the prefetching is ahead of the packing.
constexpr Size kLead = 48;
constexpr Size kPageBytes = 4096;

// Where each of `count` positions from `start` lies, given that the head begins at `origin` in block 0. The tile's last
// position stands in for those past it, whose memory may hold anything or not exist.
KVBATON_INLINE void locate(const AttentionTile& t, Size start, Size count, Size origin, Size* __restrict offsets) {
  const Size real = lesser(count, t.position + t.tokens - start);
  Size block = start / t.tokens_per_block, slot = start % t.tokens_per_block;
  for (Size i = 0; i < real; ++block, slot = 0) {
    const Size run = lesser(t.tokens_per_block - slot, real - i);
    Size offset = origin + t.blocks[block] * t.block_stride + slot * t.head_dim;
    for (Size j = 0; j < run; ++j, offset += t.head_dim) offsets[i + j] = offset;
    i += run;
  }
  const Size last = offsets[real - 1];
  for (Size i = real; i < count; ++i) offsets[i] = last;
}

// Blocks are scattered and a head's part of one is small, so the processor's own prefetcher comes too late.
template <class Element>
KVBATON_INLINE void prefetch_head(const Element* head, Size head_dim) {
  for (Size i = 0; i < head_dim; i += 64 / sizeof(Element)) __builtin_prefetch(head + i);
}

// Packs kLanes keys as columns of a panel: [pair of dimensions][position][2].
KVBATON_INLINE void pack_keys(const bf16* keys, const Size* offsets, Size head_dim, bf16* panel) {
  for (Size d = 0; d < head_dim; d += 2 * kLanes) {
    Words rows[kLanes];
    KVBATON_UNROLL for (int i = 0; i < kLanes; ++i) rows[i] = load_up_to(keys + offsets[i] + d, head_dim - d);
    transpose(rows);
    KVBATON_UNROLL for (int i = 0; i < kLanes; ++i) store(panel + (d + 2 * i) * kPanel, rows[i]);
  }
}

KVBATON_INLINE void pack_keys(const fp8* keys, const Size* offsets, Size head_dim, bf16* panel) {
  for (Size d = 0; d < head_dim; d += kWide) {
    alignas(64) bf16 wide[kLanes * kWide];
    Size places[kLanes];
    KVBATON_UNROLL for (int i = 0; i < kLanes; ++i) {
      places[i] = i * kWide;
      store(wide + places[i], widen_up_to(keys + offsets[i] + d, head_dim - d));
    }
    pack_keys(wide, places, lesser(kWide, head_dim - d), panel + d * kPanel);
  }
}

KVBATON_INLINE Size value_offset(Size dimension) { return dimension / kPanel * kPanel * kRun + dimension % kPanel * 2; }

// Packs two positions' values into each panel of dimensions: [panel][pair of positions][dimension][2].
KVBATON_INLINE void pack_values(const bf16* even, const bf16* odd, Size head_dim, bf16* pair) {
  for (Size d = 0; d < head_dim; d += 2 * kLanes) {
    const Shorts a = (Shorts)load_up_to(even + d, head_dim - d), b = (Shorts)load_up_to(odd + d, head_dim - d);
    bf16* to = pair + value_offset(d);
    store(to, zip<0>(a, b));
    store(to + 2 * kLanes, zip<1>(a, b));
  }
}

KVBATON_INLINE void pack_values(const fp8* even, const fp8* odd, Size head_dim, bf16* pair) {
  for (Size d = 0; d < head_dim; d += kWide) {
    alignas(64) bf16 wide[2][kWide];
    store(wide[0], widen_up_to(even + d, head_dim - d));
    store(wide[1], widen_up_to(odd + d, head_dim - d));
    pack_values(wide[0], wide[1], lesser(kWide, head_dim - d), pair + value_offset(d));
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

// `known_head_dim` is 0, or the tile's head_dim, which lets the compiler unroll the packing.
template <class Element, Size known_head_dim>
void attend_with(const AttentionTile& tile, const AttentionScratch& scratch) {
  const AttentionTile t = tile;  // copies, which the stores below cannot alias
  const AttentionScratch s = scratch;
  const Size head_dim = known_head_dim ? known_head_dim : t.head_dim, width = round_up(head_dim, kPanel);
  const Size rows = t.tokens * t.group, end = t.position + t.tokens;
  const float scale = t.key_scale / __builtin_sqrtf(float(head_dim));
  const Element* const cache = static_cast<const Element*>(t.keys);
  auto origin = [&](const void* head) { return static_cast<const Element*>(head) - cache; };
  auto place = [&](Size row) { return row / t.group * t.stride + row % t.group * head_dim; };

  for (Size row = 0; row < rows; ++row) {
    __builtin_memcpy(s.queries + row * width, t.queries + place(row), head_dim * sizeof(bf16));
    s.peaks[row] = -kInfinity;
  }
  __builtin_memset(s.out, 0, rows * width * sizeof(float));
  __builtin_memset(s.totals, 0, rows * kSumLanes * sizeof(float));

  for (Size start = 0; start < end; start += kStretch) {
    const Size count = lesser(kStretch, end - start), whole = round_up(count, kPanel);
    const Size first_row = start > t.position ? (start - t.position) * t.group : 0;
    auto visible = [&](Size row) { return lesser(kStretch, t.position + row / t.group + 1 - start); };

    // All that this stretch reads, in order, and then the first of what the next will.
    Size order[2 * kStretch + kLead];
    Size *keys = order, *values = order + whole, *next = values + whole;
    locate(t, start, whole, 0, keys);
    locate(t, start, whole, origin(t.values), values);
    if (start + kStretch < end) {
      locate(t, start + kStretch, kLead, 0, next);
    } else {
      locate(t.next ? *t.next : t, 0, kLead, t.next ? origin(t.next->keys) : 0, next);
    }

    // Shared memory has small pages. A line from each, this early, gets their addresses translated in time.
    const Size per_page = (kPageBytes / Size(sizeof(Element)) + head_dim - 1) / head_dim;
    for (Size i = kLead; i < 2 * whole + kLead; i += per_page) __builtin_prefetch(cache + order[i], 0, 2);

    for (Size at = 0; at < count; at += kPanel) {
      for (Size i = at; i < at + kPanel; i += kLanes) {
        KVBATON_UNROLL for (Size j = 0; j < kLanes; ++j) prefetch_head(cache + keys[i + j + kLead], head_dim);
        pack_keys(cache, keys + i, head_dim, s.panels + 2 * (i - at));
      }
      for (Size row = first_row; row < rows; row += kTileRows) {
        multiply_tile<false>(lesser(kTileRows, rows - row), {s.queries + row * width, width, s.panels, head_dim / 2,
                                                             s.scores + row * kStretch + at, kStretch});
      }
    }

    for (Size row = first_row; row < rows; ++row) weigh(s, row, visible(row), width, scale);

    for (Size at = 0; at < count; at += kRun) {
      for (Size i = at; i < lesser(at + kRun, whole); i += 2) {
        prefetch_head(cache + values[i + kLead], head_dim);
        prefetch_head(cache + values[i + kLead + 1], head_dim);
        pack_values(cache + values[i], cache + values[i + 1], head_dim, s.panels + (i - at) * kPanel);
      }
      for (Size row = first_row; row < rows; row += kTileRows) {
        // The tile's first row sees the least. What it sees in whole pairs, all do.
        const Size height = lesser(kTileRows, rows - row), seen = lesser(kRun, visible(row) - at);
        const Size shared_pairs = seen > 0 ? seen / 2 : 0;
        for (Size d = 0; d < width; d += kPanel) {
          const bf16* panel = s.panels + d * kRun;
          multiply_tile<false>(height, {s.weights + row * kStretch + at, kStretch, panel, shared_pairs,
                                        s.out + row * width + d, width, true});
          for (Size r = row; r < row + height && seen < kRun; ++r) {
            gather_rest(s.weights + r * kStretch + at, panel, shared_pairs, lesser(kRun, visible(r) - at),
                        s.out + r * width + d);
          }
        }
      }
    }
  }

  for (Size row = 0; row < rows; ++row) {
    const float share = t.value_scale / load<Sum>(s.totals + row * kSumLanes).total();
    bf16* out = t.out + place(row);
    for (Size d = 0; d < head_dim; d += kLanes) store_bf16(out + d, load(s.out + row * width + d) * share);
  }
}

template <class Element>
KVBATON_INLINE auto attend_for(Size head_dim) {
  if (head_dim == 64) return attend_with<Element, 64>;
  return head_dim == 128 ? attend_with<Element, 128> : attend_with<Element, 0>;
}

void attend(const AttentionTile& tile, const AttentionScratch& scratch) {
  (tile.in_fp8 ? attend_for<fp8>(tile.head_dim) : attend_for<bf16>(tile.head_dim))(tile, scratch);
}

}  // namespace
}  // namespace kvbaton
