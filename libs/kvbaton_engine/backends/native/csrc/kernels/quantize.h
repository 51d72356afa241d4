// From bf16 to integers: activations at each product, and weights at load.
#pragma once

#include "byte_dot.h"

namespace kvbaton {
namespace {

constexpr float kLeastPeak = 0x1p-100f;  // for a block of zeros
constexpr float kToInteger = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits

template <class Fold>
KVBATON_INLINE int32_t fold_lanes(Ints x, Fold fold) {
  KVBATON_UNROLL for (int n = 1; n < kLanes; n *= 2) x = fold(zip<0>(x, x), zip<1>(x, x));
  return x[0];
}

// Writes `size` activations in runs that are `stride` apart.
KVBATON_INLINE BlockScale quantize_block(const bf16* x, Size size, int8_t* out, Size stride) {
  using Narrow = int8_t __attribute__((vector_size(kLanes)));
  // Compared as integers, so that a NaN wins, and reaches the outputs through the step.
  auto most = [](Ints a, Ints b) { return a > b ? a : b; };
  Ints peaks = (Ints)splat(kLeastPeak), sums = {};
  for (Size i = 0; i < size; i += kLanes) peaks = most(peaks, (Ints)load_bf16(x + i) & 0x7fffffff);
  const float peak = __builtin_bit_cast(float, fold_lanes(peaks, most)), factor = 127 / peak;
  for (Size i = 0; i < size; i += kLanes) {
    const Ints rounded = (Ints)((Words)(load_bf16(x + i) * factor + kToInteger) << 24) >> 24;
    store(out + i / kRun * stride + i % kRun, __builtin_convertvector(rounded, Narrow));
    sums += rounded;
  }
  return {peak / 127, fold_lanes(sums, [](Ints a, Ints b) { return a + b; })};
}

IntegerRows quantize_rows(const Rows& rows, Size block, const int32_t* order, void* room) {
  const Size size = 2 * rows.pairs;
  const Size stride = (round_up(rows.count * kRun, 64) / 64 | 1) * 64;  // an odd number of cache lines
  int8_t* values = static_cast<int8_t*>(room);
  auto* scales = reinterpret_cast<BlockScale*>(values + size / kRun * stride);
  for (Size row = 0; row < rows.count; ++row) {
    const bf16* x = rows.x + row * rows.stride;
    for (Size first = 0, index = 0; first < size; first += block, ++index) {
      const Size count = lesser(block, size - first);
      bf16 gathered[kLargestBlock];
      for (Size i = 0; order && i < count; ++i) gathered[i] = x[order[first + i]];
      scales[index * rows.count + row] =
          quantize_block(order ? gathered : x + first, count, values + first / kRun * stride + row * kRun, stride);
    }
  }
  return {values, scales, stride, rows.count};
}

// A block's codes stand for scale * (code - zero).
struct Grid {
  float scale, zero;
  float explained;  // of the block's sum of squares; the rest is the squared error
};

KVBATON_INLINE Floats nearest_within(Floats x, Floats least, Floats most) {
  return (x < least ? least : x > most ? most : x) + kToInteger - kToInteger;
}

// Rounds the block to each of kTries grids, whose steps go up from `step` by `rise`. Each then gets the scale that
// fits its codes best. A lane is a grid, so every sum is one chain, whatever the vector's width.
KVBATON_INLINE void try_grids(const float* w, Size size, float top, float zero, float step, float rise, Grid& best) {
  constexpr int kTries = 16;
  const Floats least = splat(-zero), most = splat(top - zero);
  for (int first = 0; first < kTries; first += kLanes) {
    Floats inverse, cross = {}, squares = {};
    KVBATON_UNROLL for (int i = 0; i < kLanes; ++i) inverse[i] = float(first + i);
    inverse = 1.f / (step + inverse * rise);
    for (Size i = 0; i < size; ++i) {
      const Floats level = nearest_within(w[i] * inverse, least, most);
      cross += level * w[i];
      squares += level * level;
    }
    const Floats scales = cross / squares, explained = scales * cross;
    for (int i = 0; i < kLanes; ++i) {
      if (explained[i] > best.explained) best = {scales[i], zero, explained[i]};
    }
  }
}

// Clipping a block's extremes a little often buys more for its other weights than it costs.
KVBATON_INLINE Grid search_grid(const float* w, Size size, int bits, bool symmetric) {
  const float top = float((1 << bits) - 1);
  float low = -kLeastPeak, high = kLeastPeak;
  for (Size i = 0; i < size; ++i) low = w[i] < low ? w[i] : low, high = w[i] > high ? w[i] : high;
  const float middle = float(1 << (bits - 1));
  const float step = symmetric ? (high > -low ? high : -low) / (middle - 1) : (high - low) / top;
  Grid best{step, middle, 0};
  const float finest = step * (1 - 2.5f / top), rise = step * (0.22f / top);
  if (symmetric) {
    try_grids(w, size, top, middle, finest, rise, best);
  } else {
    const float zero = -low / step < top - 1 ? float(int(-low / step)) : top - 1;
    for (float each : {zero, zero + 1}) try_grids(w, size, top, each, finest, rise, best);
  }
  return best;
}

void quantize_weights(const bf16* row, Size inputs, const IntegerScheme& scheme, uint8_t* codes, float* scales,
                      uint8_t* zeros) {
  using Narrow = uint8_t __attribute__((vector_size(kLanes)));
  for (Size first = 0; first < inputs; first += scheme.block) {
    const Size size = lesser(scheme.block, inputs - first);
    alignas(64) float w[kLargestBlock] = {};
    uint8_t rounded[kLargestBlock];
    bool finite = true;
    for (Size i = 0; i < size; ++i) {
      w[i] = __builtin_bit_cast(float, uint32_t(row[first + i]) << 16);
      finite &= (row[first + i] & 0x7f80) != 0x7f80;
    }
    const Grid grid = finite ? search_grid(w, size, scheme.bits, scheme.symmetric) : Grid{__builtin_nanf(""), 0, 0};
    const Floats least = splat(-grid.zero), most = splat(float((1 << scheme.bits) - 1) - grid.zero);
    for (Size i = 0; i < size; i += kLanes) {
      const Floats level = finite ? nearest_within(load(w + i) / grid.scale, least, most) : Floats{};
      store(rounded + i, __builtin_convertvector(__builtin_convertvector(level + grid.zero, Ints), Narrow));
    }
    __builtin_memcpy(codes + first, rounded, size);
    *scales++ = grid.scale;
    *zeros++ = uint8_t(grid.zero);
  }
}

}  // namespace
}  // namespace kvbaton
