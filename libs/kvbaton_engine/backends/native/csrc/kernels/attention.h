// Attention over paged KV, the same for prefill, decode and verification.
//
// Keys and values are repacked as panels, so both products are the matmul's chains: along the head for a score, and
// along the positions for an output. A row's result takes in no position that it does not see, not even times zero.
// FP8 is widened as it is packed. Its scales join the two factors that the scores and the outputs have anyway.
// A sink is the first score of its row's softmax.
#pragma once

#include "decode_attention.h"
#include "matmul.h"
#include "rows.h"

namespace kvbaton {
namespace {

constexpr Size kPageBytes = 4096;

// The first position that a token at `position` sees.
KVBATON_INLINE Size window_start(const AttentionTile& t, Size position) { return greater(0, position + 1 - t.window); }

// One past the last position that it sees.
KVBATON_INLINE Size visible_end(const AttentionTile& t, Size position) { return greater(position + 1, t.ahead_end); }

// Where each of `count` positions from `start` lies, given that the head begins at `origin` in block 0. For positions
// that the tile does not see, whose memory may hold anything or be freed, the nearest that it does see stands in.
KVBATON_INLINE void locate(const AttentionTile& t, Size start, Size count, Size origin, Size* __restrict offsets) {
  const Size from = greater(0, window_start(t, t.position) - start);
  const Size to = lesser(count, visible_end(t, t.position + t.tokens - 1) - start);
  Size block = (start + from) / t.tokens_per_block, slot = (start + from) % t.tokens_per_block;
  for (Size i = from; i < to; ++block, slot = 0) {
    const Size run = lesser(t.tokens_per_block - slot, to - i);
    Size offset = origin + t.blocks[block] * t.block_stride + slot * t.head_dim;
    for (Size j = 0; j < run; ++j, offset += t.head_dim) offsets[i + j] = offset;
    i += run;
  }
  const Size first = offsets[from], last = offsets[to - 1];
  for (Size i = 0; i < from; ++i) offsets[i] = first;
  for (Size i = to; i < count; ++i) offsets[i] = last;
}

// Blocks are scattered and a head's part of one is small, so the processor's own prefetcher comes too late.
// The hint asks for the second-level cache, which can have more misses in flight than the first.
template <class Element>
KVBATON_INLINE void prefetch_head(const Element* head, Size head_dim) {
  for (Size i = 0; i < head_dim; i += 64 / sizeof(Element)) __builtin_prefetch(head + i, 0, 2);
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

KVBATON_INLINE Size value_offset(Size dimension) {
  return dimension / kPanel * kPanel * kValueRun + dimension % kPanel * 2;
}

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

// Turns a row's scores into bf16 weights, and rescales the output of earlier softmax blocks to the new peak.
KVBATON_INLINE void online_softmax(const AttentionScratch& s, Size row, Visible visible, Size width, float scale) {
  float *scores = s.scores + row * kSoftmaxBlock, *out = s.out + row * width;
  Operand* weights = static_cast<Operand*>(s.weights) + row * kSoftmaxBlock;
  const Size size = round_up(visible.to, kSumLanes);
  for (Size i = 0; i < visible.from; ++i) scores[i] = -kInfinity;
  for (Size i = visible.to; i < size; ++i) scores[i] = -kInfinity;
  const float before = s.peaks[row], here = peak(scores, size), top = here > before ? here : before;
  s.peaks[row] = top;

  const Floats decay = exp_nonpositive(splat((before - top) * scale));
  for (Size d = 0; d < width; d += kLanes) store(out + d, load(out + d) * decay);
  Sum total = load<Sum>(s.totals + row * kSumLanes);
  for (Floats& part : total.parts) part *= decay;
  total.add(size, [&](Size i) { return store_bf16(weights + i, exp_nonpositive((load(scores + i) - top) * scale)); });
  store(s.totals + row * kSumLanes, total);
}

// Continues one row's chains over some positions, which may begin or end in the middle of a pair.
KVBATON_INLINE void add_values(const Operand* weights, const bf16* panel, Visible visible, float* out) {
  if (visible.from >= visible.to) return;
  for (Size pair = visible.from / 2; 2 * pair < visible.to; ++pair) {
    const uint32_t mask = visible.mask(pair);
    for (Size d = 0; d < kPanel; d += kLanes) {
      store(out + d, dot(load(out + d), load<Words>(panel + (pair * kPanel + d) * 2) & mask, weights + 2 * pair));
    }
  }
}

// `known_head_dim` is 0, or the tile's head_dim and value_dim, which lets the compiler unroll the packing.
template <class Element, Size known_head_dim>
void attend_with(const AttentionTile& tile, const AttentionScratch& scratch) {
  const AttentionTile t = tile;  // copies, which the stores below cannot alias
  const AttentionScratch s = scratch;
  const Size head_dim = known_head_dim ? known_head_dim : t.head_dim, query_width = round_up(head_dim, kPanel);
  const Size value_dim = known_head_dim ? known_head_dim : t.value_dim, width = round_up(value_dim, kPanel);
  const Size rows = t.tokens * t.group, end = visible_end(t, t.position + t.tokens - 1);
  const float scale = t.key_scale / t.score_divisor;
  const Element* const cache = static_cast<const Element*>(t.keys);
  Operand *const queries = static_cast<Operand*>(s.queries), *const weights = static_cast<Operand*>(s.weights);
  auto origin = [&](const void* head) { return static_cast<const Element*>(head) - cache; };

  __builtin_memset(s.out, 0, rows * width * sizeof(float));
  __builtin_memset(s.totals, 0, rows * kSumLanes * sizeof(float));
  for (Size row = 0; row < rows; ++row) {
    const bf16* query = t.queries + row / t.group * t.query_stride + row % t.group * head_dim;
    for (Size d = 0; d < head_dim; d += kLanes) to_operands(query + d, queries + row * query_width + d);
    s.peaks[row] = t.sinks ? t.sinks[row % t.group] / scale : -kInfinity;
    if (t.sinks) s.totals[row * kSumLanes] = 1;
  }

  const Size begin = window_start(t, t.position);
  for (Size start = begin / kSoftmaxBlock * kSoftmaxBlock; start < end; start += kSoftmaxBlock) {
    const Size count = lesser(kSoftmaxBlock, end - start), whole = round_up(count, kPanel);
    const Size skipped = greater(0, begin - start) / kValueRun * kValueRun;
    // The rows that see some of this softmax block.
    const Size first_row = start < t.ahead_end ? 0 : greater(0, start - t.position) * t.group;
    const Size end_row = lesser(t.tokens, start + kSoftmaxBlock + t.window - 1 - t.position) * t.group;
    auto visible = [&](Size row) {
      const Size position = t.position + row / t.group;
      return Visible{window_start(t, position), visible_end(t, position)}.within(start, kSoftmaxBlock);
    };

    // All that this softmax block reads, in order, and then the first of what the next will.
    Size order[2 * kSoftmaxBlock + kLead];
    Size *keys = order, *values = order + whole, *next = values + whole;
    locate(t, start, whole, 0, keys);
    locate(t, start, whole, origin(t.values), values);
    if (start + kSoftmaxBlock < end) {
      locate(t, start + kSoftmaxBlock, kLead, 0, next);
    } else {
      const AttentionTile& following = t.next ? *t.next : t;
      locate(following, window_start(following, following.position), kLead, origin(following.keys), next);
    }

    // Shared memory has small pages. A line from each, this early, gets their addresses translated in time.
    const Size per_page = (kPageBytes / Size(sizeof(Element)) + head_dim - 1) / head_dim;
    for (Size i = kLead; i < 2 * whole + kLead; i += per_page) __builtin_prefetch(cache + order[i], 0, 2);

    if constexpr (kDecodeRows && sizeof(Element) == sizeof(bf16)) {
      if (rows <= kMostDecodeRows && head_dim % kDecodeDims == 0 && value_dim % kDecodeDims == 0) {
        DecodeBlock block{cache, keys, values, head_dim, value_dim, {visible(first_row).from, visible(end_row - 1).to}};
        for (Size row = first_row; row < end_row; row += kDecodeRows) {
          score_keys(end_row - row, block, queries + row * head_dim, s.scores + row * kSoftmaxBlock);
        }
        for (Size row = first_row; row < end_row; ++row) online_softmax(s, row, visible(row), width, scale);
        for (Size row = first_row, heads; row < end_row; row += heads) {
          heads = lesser(kDecodeRows, t.group - row % t.group);  // of one token, so that they see the same positions
          block.visible = visible(row);
          weigh_values(heads, block, weights + row * kSoftmaxBlock, s.out + row * value_dim);
        }
        continue;
      }
    }

    for (Size at = skipped; at < count; at += kPanel) {
      for (Size i = at; i < at + kPanel; i += kLanes) {
        KVBATON_UNROLL for (Size j = 0; j < kLanes; ++j) prefetch_head(cache + keys[i + j + kLead], head_dim);
        pack_keys(cache, keys + i, head_dim, s.panels + 2 * (i - at));
      }
      for (Size row = first_row; row < end_row; row += kTileRows) {
        multiply_tile<false>(lesser(kTileRows, end_row - row),
                             {queries + row * query_width, query_width, s.panels, head_dim / 2,
                              s.scores + row * kSoftmaxBlock + at, kSoftmaxBlock});
      }
    }

    for (Size row = first_row; row < end_row; ++row) online_softmax(s, row, visible(row), width, scale);

    for (Size at = skipped; at < count; at += kValueRun) {
      for (Size i = at; i < lesser(at + kValueRun, whole); i += 2) {
        prefetch_head(cache + values[i + kLead], value_dim);
        prefetch_head(cache + values[i + kLead + 1], value_dim);
        pack_values(cache + values[i], cache + values[i + 1], value_dim, s.panels + (i - at) * kPanel);
      }
      for (Size row = first_row; row < end_row; row += kTileRows) {
        // The whole pairs that all these rows see are multiplied together. Each row adds its own edges, in order.
        const Size height = lesser(kTileRows, end_row - row);
        auto seen = [&](Size r) { return visible(r).within(at, kValueRun); };
        const Size from = round_up(seen(row + height - 1).from, 2), to = greater(from, seen(row).to & -2);
        for (Size d = 0; d < width; d += kPanel) {
          const bf16* panel = s.panels + d * kValueRun;
          auto add_edge = [&](Size r, Visible edge) {
            add_values(weights + r * kSoftmaxBlock + at, panel, edge, s.out + r * width + d);
          };
          for (Size r = row; r < row + height && from > 0; ++r) add_edge(r, {seen(r).from, lesser(from, seen(r).to)});
          if (from < to) {
            multiply_tile<false>(height,
                                 {weights + row * kSoftmaxBlock + at + from, kSoftmaxBlock, panel + from * kPanel,
                                  (to - from) / 2, s.out + row * width + d, width, true});
          }
          for (Size r = row; r < row + height && to < kValueRun; ++r) add_edge(r, {to, seen(r).to});
        }
      }
    }
  }

  for (Size row = 0; row < rows; ++row) {
    const float share = t.value_scale / load<Sum>(s.totals + row * kSumLanes).total();
    bf16* out = t.out + row / t.group * t.out_stride + row % t.group * value_dim;
    for (Size d = 0; d < value_dim; d += kLanes) store_bf16(out + d, load(s.out + row * width + d) * share);
  }
}

template <class Element>
KVBATON_INLINE auto attend_for(const AttentionTile& tile) {
  const Size head_dim = tile.value_dim == tile.head_dim ? tile.head_dim : 0;
  if (head_dim == 64) return attend_with<Element, 64>;
  return head_dim == 128 ? attend_with<Element, 128> : attend_with<Element, 0>;
}

void attend(const AttentionTile& tile, const AttentionScratch& scratch) {
  (tile.in_fp8 ? attend_for<fp8>(tile) : attend_for<bf16>(tile))(tile, scratch);
}

}  // namespace
}  // namespace kvbaton
