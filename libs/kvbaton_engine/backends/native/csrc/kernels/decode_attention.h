// Attention's two products for a single token, straight from the cache.
//
// So few rows do not pay for packing. These run the same chains as the packed products, and ask for memory at an even
// rate, so that the arithmetic is hidden in the wait for it.
#pragma once

#include "simd.h"

namespace kvbaton {
namespace {

// How many keys or values the prefetching is ahead of their use.
constexpr Size kLead = 48;
// The most query heads to a KV head that are done here. With more, or with narrower vectors, packing is as quick.
constexpr int kDecodeRows = kLanes == 16 ? 4 : 0;

// The positions that a row sees, counted from the start of a softmax block or of a run of values.
struct Visible {
  Size from, to;

  KVBATON_INLINE Visible within(Size start, Size count) const {
    return {greater(0, from - start), lesser(count, to - start)};
  }
  // Keeps those of a pair of positions' values that are seen.
  KVBATON_INLINE uint32_t mask(Size pair) const {
    return (2 * pair >= from ? 0xffff : 0) | (2 * pair + 1 < to ? 0xffff0000 : 0);
  }
};

// One softmax block. The offsets are into `cache`, and go on for kLead positions past those that are used.
struct DecodeBlock {
  const bf16* cache;
  const Size *keys, *values;
  Visible visible;
};

template <Size head_dim, int rows = kDecodeRows>
void score_keys(Size count, const DecodeBlock& block, const Operand* queries, float* scores) {
  if constexpr (rows > 1) {
    if (count < rows) return score_keys<head_dim, rows - 1>(count, block, queries, scores);
  }
  const DecodeBlock b = block;  // a copy, which the stores below cannot alias
  for (Size at = b.visible.from / kLanes * kLanes; at < b.visible.to; at += kLanes) {
    Floats sums[rows] = {};
    for (Size d = 0; d < head_dim; d += 2 * kLanes) {
      Words pairs[kLanes];
      KVBATON_UNROLL for (int i = 0; i < kLanes; ++i) pairs[i] = load<Words>(b.cache + b.keys[at + i] + d);
      transpose(pairs);
      KVBATON_UNROLL for (int i = 0; i < kLanes; ++i) {
        const Size line = d / 2 + i, lines = head_dim / (2 * kLanes);  // in the order of their addresses
        __builtin_prefetch(b.cache + b.keys[at + kLead + line / lines] + line % lines * 2 * kLanes, 0, 2);
        KVBATON_UNROLL for (int r = 0; r < rows; ++r) {
          sums[r] = dot(sums[r], pairs[i], queries + r * head_dim + d + 2 * i);
        }
      }
    }
    KVBATON_UNROLL for (int r = 0; r < rows; ++r) store(scores + r * kSoftmaxBlock + at, sums[r]);
  }
}

template <Size head_dim, int rows = kDecodeRows>
void weigh_values(Size count, const DecodeBlock& block, const Operand* weights, float* out) {
  if constexpr (rows > 1) {
    if (count < rows) return weigh_values<head_dim, rows - 1>(count, block, weights, out);
  }
  constexpr int kVectors = head_dim / kLanes;
  const DecodeBlock b = block;
  Floats sums[rows][kVectors];
  KVBATON_UNROLL for (int r = 0; r < rows; ++r) {
    KVBATON_UNROLL for (int v = 0; v < kVectors; ++v) sums[r][v] = load(out + r * head_dim + v * kLanes);
  }
  for (Size pair = b.visible.from / 2; 2 * pair < b.visible.to; ++pair) {
    const Size* values = b.values + 2 * pair;
    KVBATON_UNROLL for (int v = 0; v < kVectors; v += 2) {
      const Size d = v * kLanes;
      __builtin_prefetch(b.cache + values[kLead] + d, 0, 2);
      __builtin_prefetch(b.cache + values[kLead + 1] + d, 0, 2);
      const Shorts first = load<Shorts>(b.cache + values[0] + d), second = load<Shorts>(b.cache + values[1] + d);
      const Words lower = (Words)zip<0>(first, second) & b.visible.mask(pair);
      const Words upper = (Words)zip<1>(first, second) & b.visible.mask(pair);
      KVBATON_UNROLL for (int r = 0; r < rows; ++r) {
        sums[r][v] = dot(sums[r][v], lower, weights + r * kSoftmaxBlock + 2 * pair);
        sums[r][v + 1] = dot(sums[r][v + 1], upper, weights + r * kSoftmaxBlock + 2 * pair);
      }
    }
  }
  KVBATON_UNROLL for (int r = 0; r < rows; ++r) {
    KVBATON_UNROLL for (int v = 0; v < kVectors; ++v) store(out + r * head_dim + v * kLanes, sums[r][v]);
  }
}

}  // namespace
}  // namespace kvbaton
