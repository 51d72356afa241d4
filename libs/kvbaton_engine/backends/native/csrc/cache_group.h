// The KV of the layers that share a block table.
#pragma once

#include <algorithm>
#include <vector>

#include "weights.h"

namespace kvbaton {

// [block][layer][K or V][head][token][head_dim]
struct CacheGroup {
  static constexpr Size kNoWindow = Size(1) << 48;

  void* data;
  Owner owner;
  bool in_fp8;  // or else in bf16
  Size blocks, block_stride, layers, heads, tokens_per_block, head_dim;
  Size window;                // a token sees itself and the window - 1 before it
  std::vector<float> scales;  // [layer][K or V], for fp8

  void* head(Size layer, bool values, Size index, Size slot = 0) const {
    const Size at = ((layer * 2 + values) * heads + index) * tokens_per_block * head_dim + slot;
    return static_cast<char*>(data) + at * (in_fp8 ? sizeof(fp8) : sizeof(bf16));
  }
  float scale(Size layer, bool values) const { return in_fp8 ? scales[layer * 2 + values] : 1.f; }
  // The first entry of a block table that a token at `position` reads. Those before it may have been freed.
  Size first_block(Size position) const { return std::max<Size>(0, position + 1 - window) / tokens_per_block; }
};

}  // namespace kvbaton
