// The memory that activations live in.
#pragma once

#include <memory>

#include "platform.h"
#include "scalar.h"

namespace kvbaton {

// Rows for each token of the pass or, if `selected`, for each token that wants logits.
// Whatever writes a row also writes the zeros that pad it, so nothing passes from one pass to the next.
struct Buffer {
  Buffer(Size tokens, Size width, bool rounded, bool selected, Size rows_per_token)
      : capacity(checked_capacity(tokens, rows_per_token, width)),
        width(width),
        stride(row_stride(width, rounded)),
        rows_per_token(rows_per_token),
        rounded(rounded),
        selected(selected),
        memory(capacity * stride * (rounded ? sizeof(bf16) : sizeof(float))) {}

  template <class T>
  T* row(Size index) const {
    return memory.as<T>() + index * stride;
  }

  const Size capacity, width, stride;
  const Size rows_per_token;  // 1, or top_k inside a mixture of experts
  const bool rounded;         // bf16, not fp32
  const bool selected;
  const Mapping memory;

 private:
  static Size checked_capacity(Size tokens, Size rows_per_token, Size width) {
    require(tokens > 0 && rows_per_token > 0 && tokens <= (1 << 24) / rows_per_token && width > 0 && width <= 1 << 23,
            "a buffer's size is out of range");
    return tokens * rows_per_token;
  }

  // An odd number of cache lines, so that the rows of a tile fall into different cache sets.
  static Size row_stride(Size width, bool rounded) {
    const Size line = rounded ? 32 : 16;
    return (padded(width) / line | 1) * line;
  }
};
using BufferPtr = std::shared_ptr<Buffer>;

}  // namespace kvbaton
