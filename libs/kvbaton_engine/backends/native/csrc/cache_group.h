// What the layers that share a block table keep of their sequences.
#pragma once

#include <algorithm>
#include <vector>

#include "weights.h"

namespace kvbaton {

// [block][layer][vector][head][token][head_dim], where only the last two axes need be contiguous.
//
// A head's vectors are a key and a value, or one latent that is both. A state has one vector and one "token".
struct CacheGroup {
  static constexpr Size kNoWindow = Size(1) << 48;

  void* data;
  Owner owner;
  Size element_bytes;  // of FP8, of bf16, or of a state's fp32
  Size blocks, layers, vectors, heads, tokens_per_block, head_dim;
  Size block_stride, layer_stride, vector_stride, head_stride;
  Size window;                // a token sees itself and the window - 1 before it
  std::vector<float> scales;  // [layer][vector], for FP8

  bool in_fp8() const { return element_bytes == sizeof(fp8); }
  bool is_state() const { return element_bytes == sizeof(float); }

  // `offset` elements on from that head's place in block 0.
  void* head(Size layer, Size vector, Size index, Size offset = 0) const {
    const Size at = layer * layer_stride + vector * vector_stride + index * head_stride + offset;
    return static_cast<char*>(data) + at * element_bytes;
  }
  float scale(Size layer, Size vector) const { return in_fp8() ? scales[layer * vectors + vector] : 1.f; }
  // The first entry of a block table that a token at `position` reads. Those before it may have been freed.
  Size first_block(Size position) const { return std::max<Size>(0, position + 1 - window) / tokens_per_block; }
};

// One key head of a gated DeltaNet layer. `DeltaRun` says how its state is laid out.
struct DeltaShape {
  Size key_dim, value_dim, values_per_key, taps;

  Size values() const { return values_per_key * value_dim; }
  Size channels() const { return 2 * key_dim + values(); }
  Size state_size() const { return key_dim * values() + (taps - 1) * channels(); }
};

}  // namespace kvbaton
