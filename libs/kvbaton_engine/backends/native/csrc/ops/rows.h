// Elementwise loops that several ops share. Each value is rounded as written, so vectorising them changes no bit.
#pragma once

#include <algorithm>
#include <type_traits>

#include "../buffer.h"

namespace kvbaton {

template <class From, class To>
void convert(const From* from, Size count, To* to) {
  if constexpr (std::is_same_v<From, To>) {
    std::copy_n(from, count, to);
  } else if constexpr (std::is_same_v<To, bf16>) {
    std::transform(from, from + count, to, to_bf16);
  } else {
    std::transform(from, from + count, to, to_float);
  }
}

// Calls `use` with a pointer to the row, as bf16 or as float.
template <class Use>
void with_row(const Buffer& buffer, Size row, const Use& use) {
  buffer.rounded ? use(buffer.row<bf16>(row)) : use(buffer.row<float>(row));
}

// Writes x * factor + residual as a row of `out`, and pads it. `x` may be that row.
inline void write_scaled(const float* x, float factor, const Buffer* residual, const Buffer& out, Size row) {
  float* to = out.row<float>(row);
  const Size width = out.width;
  if (residual) {
    const float* added = residual->row<float>(row);
    for (Size i = 0; i < width; ++i) to[i] = x[i] * factor + added[i];
  } else {
    for (Size i = 0; i < width; ++i) to[i] = x[i] * factor;
  }
  std::fill(to + width, to + padded(width), 0.f);
}

}  // namespace kvbaton
