// Attention's two products for a decode, or for a few drafts, straight from the cache.
//
// So few rows do not pay for packing. These run the same chains as the packed products, and ask for memory at an even
// rate, so that the arithmetic is hidden in the wait for it.
#pragma once

#include "tile.h"

namespace kvbaton {
namespace {

// How many keys or values the prefetching is ahead of their use.
constexpr Size kLead = 48;
// The rows that are taken at a time, and the most that a tile may have. With more, or with narrower vectors, packing is
// as quick.
constexpr int kDecodeRows = kLanes == 16 ? 8 : 0, kMostDecodeRows = 3 * kDecodeRows;
// The dimensions of one load, which a head must have a whole number of.
constexpr Size kDecodeDims = 2 * kLanes;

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
  Size key_dim, value_dim;
  Visible visible;
};

// Asks for the keys or the values of one position after another, a cache line at a time.
struct LinePrefetcher {
  const bf16* cache;
  const Size* offsets;
  Size size, at = 0;

  KVBATON_INLINE void next() {
    __builtin_prefetch(cache + *offsets + at, 0, 2);
    at += kDecodeDims;
    if (at == size) at = 0, ++offsets;
  }
};

template <int rows = kDecodeRows>
void score_keys(Size count, const DecodeBlock& block, const Operand* queries, float* scores) {
  if constexpr (rows > 1) {
    if (count < rows) return score_keys<rows - 1>(count, block, queries, scores);
  }
  const DecodeBlock b = block;  // a copy, which the stores below cannot alias
  for (Size at = b.visible.from / kLanes * kLanes; at < b.visible.to; at += kLanes) {
    LinePrefetcher ahead{b.cache, b.keys + at + kLead, b.key_dim};
    Floats sums[rows] = {};
    RowPointers<rows> query(queries, b.key_dim);
    for (Size d = 0; d < b.key_dim; d += kDecodeDims) {
      Words pairs[kLanes];
      KVBATON_UNROLL for (int i = 0; i < kLanes; ++i) pairs[i] = load<Words>(b.cache + b.keys[at + i] + d);
      transpose(pairs);
      KVBATON_UNROLL for (int i = 0; i < kLanes; ++i) {
        ahead.next();
        KVBATON_UNROLL for (int r = 0; r < rows; ++r) sums[r] = dot(sums[r], pairs[i], query[r]);
        query.next_pair();
      }
    }
    KVBATON_UNROLL for (int r = 0; r < rows; ++r) store(scores + r * kSoftmaxBlock + at, sums[r]);
  }
}

// The sums of a few dimensions stay in registers for a run of positions.
template <int rows = kDecodeRows>
void weigh_values(Size count, const DecodeBlock& block, const Operand* weights, float* out) {
  if constexpr (rows > 1) {
    if (count < rows) return weigh_values<rows - 1>(count, block, weights, out);
  }
  constexpr Size kPairs = 8;
  const DecodeBlock b = block;
  for (Size first = b.visible.from / 2, end = (b.visible.to + 1) / 2; first < end; first += kPairs) {
    LinePrefetcher ahead{b.cache, b.values + 2 * first + kLead, b.value_dim};
    for (Size d = 0; d < b.value_dim; d += kDecodeDims) {
      Floats sums[rows][2];
      KVBATON_UNROLL for (int r = 0; r < rows; ++r) {
        KVBATON_UNROLL for (int v = 0; v < 2; ++v) sums[r][v] = load(out + r * b.value_dim + d + v * kLanes);
      }
      for (Size pair = first; pair < lesser(first + kPairs, end); ++pair) {
        ahead.next(), ahead.next();
        const Shorts even = load<Shorts>(b.cache + b.values[2 * pair] + d);
        const Shorts odd = load<Shorts>(b.cache + b.values[2 * pair + 1] + d);
        Words values[2] = {(Words)zip<0>(even, odd), (Words)zip<1>(even, odd)};
        if (2 * pair < b.visible.from || 2 * pair + 1 == b.visible.to) [[unlikely]] {
          for (Words& half : values) half &= b.visible.mask(pair);
        }
        KVBATON_UNROLL for (int r = 0; r < rows; ++r) {
          KVBATON_UNROLL for (int v = 0; v < 2; ++v) {
            sums[r][v] = dot(sums[r][v], values[v], weights + r * kSoftmaxBlock + 2 * pair);
          }
        }
      }
      KVBATON_UNROLL for (int r = 0; r < rows; ++r) {
        KVBATON_UNROLL for (int v = 0; v < 2; ++v) store(out + r * b.value_dim + d + v * kLanes, sums[r][v]);
      }
    }
  }
}

}  // namespace
}  // namespace kvbaton
