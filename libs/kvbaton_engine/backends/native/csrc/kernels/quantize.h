// From bf16 to integers: activations at each product, and weights at load.
#pragma once

#include "byte_dot.h"

namespace kvbaton {
namespace {

constexpr float kLeastPeak = 0x1p-100f;  // for a block of zeros
constexpr float kToInteger = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits

// Lane i of the result folds the lanes of x[i].
template <class Fold>
KVBATON_INLINE Ints fold_each(Ints (&x)[kLanes], Fold fold) {
  KVBATON_UNROLL for (int n = kLanes / 2; n; n /= 2) {
    KVBATON_UNROLL for (int i = 0; i < n; ++i) x[i] = fold(zip<0>(x[i], x[i + n]), zip<1>(x[i], x[i + n]));
  }
  return x[0];
}

// Writes `size` activations, which are at most kLanes blocks. Their runs, and their scales, are as `layout` has them.
KVBATON_INLINE void quantize_blocks(const bf16* x, Size size, Size block, const IntegerRows& layout, int8_t* out,
                                    BlockScale* scales) {
  using Narrow = int8_t __attribute__((vector_size(kLanes)));
  // Compared as integers, so that a NaN wins, and reaches the outputs through the step.
  auto most = [](Ints a, Ints b) { return a > b ? a : b; };
  Ints each[kLanes];
  for (Size b = 0; b < kLanes; ++b) {
    Ints peaks = (Ints)splat(kLeastPeak);
    for (Size i = b * block; i < lesser(size, (b + 1) * block); i += kLanes)
      peaks = most(peaks, (Ints)load_bf16(x + i) & 0x7fffffff);
    each[b] = peaks;
  }
  const Floats peaks = (Floats)fold_each(each, most), factors = 127 / peaks, steps = peaks / 127;
  for (Size b = 0; b < kLanes; ++b) {
    Ints sums = {};
    for (size_t i = b * block; Size(i) < lesser(size, (b + 1) * block); i += kLanes) {
      const Ints rounded = (Ints)((Words)(load_bf16(x + i) * factors[b] + kToInteger) << 24) >> 24;
      store(out + i / kRun * layout.stride + i % kRun, __builtin_convertvector(rounded, Narrow));
      sums += rounded;
    }
    each[b] = sums;
  }
  const Ints sums = fold_each(each, [](Ints a, Ints b) { return a + b; });
  for (Size b = 0; b * block < size; ++b) scales[b * layout.count] = {steps[b], sums[b]};
}

IntegerRows quantize_rows(const Rows& rows, Size block, const int32_t* order, void* room) {
  const Size size = 2 * rows.pairs;
  const Size stride = (round_up(rows.count * kRun, 64) / 64 | 1) * 64;  // an odd number of cache lines
  int8_t* values = static_cast<int8_t*>(room);
  auto* scales = reinterpret_cast<BlockScale*>(values + size / kRun * stride);
  const IntegerRows layout{values, scales, stride, rows.count};
  for (Size row = 0; row < rows.count; ++row) {
    const bf16* x = rows.x + row * rows.stride;
    for (Size first = 0, index = 0; first < size; first += kLanes * block, index += kLanes) {
      const Size count = lesser(kLanes * block, size - first);
      bf16 gathered[kLanes * kLargestBlock];
      for (Size i = 0; order && i < count; ++i) gathered[i] = x[order[first + i]];
      quantize_blocks(order ? gathered : x + first, count, block, layout, values + first / kRun * stride + row * kRun,
                      scales + index * rows.count + row);
    }
  }
  return layout;
}

KVBATON_INLINE Floats nearest_within(Floats x, float least, float most) {
  return (x < least ? splat(least) : x > most ? splat(most) : x) + kToInteger - kToInteger;
}

// The bf16 scale that leaves a run of weights the least squared error, for levels from -reach to reach - 1. A weight's
// error counts by its square plus the run's mean square: with equal counts, the search clips the large weights that a
// model depends on most.
//
// Each try puts the largest weight near the lowest level, rounds the others to suit, and then fits a scale to those
// levels. A lane is a try, so every sum is one chain, whatever the vector's width.
KVBATON_INLINE float search_scale(const float (&w)[kRun], float reach) {
  constexpr int kTries = 16;
  float extreme = kLeastPeak, counts[kRun], mean = 0;
  for (float each : w) extreme = __builtin_fabsf(each) > __builtin_fabsf(extreme) ? each : extreme;
  for (Size i = 0; i < kRun; ++i) counts[i] = (w[i] / extreme) * (w[i] / extreme);
  for (float square : counts) mean += square / kRun;
  float best = kLeastPeak, most_explained = 0;
  for (int first = 0; first < kTries; first += kLanes) {
    Floats tries, cross = {}, squares = {};
    KVBATON_UNROLL for (int i = 0; i < kLanes; ++i) tries[i] = float(first + i);
    const Floats factor = (tries * 0.15f + (reach - 1.25f)) / -extreme;
    for (Size i = 0; i < kRun; ++i) {
      const Floats level = nearest_within(w[i] * factor, -reach, reach - 1), counted = level * (counts[i] + mean);
      cross += counted * w[i];
      squares += counted * level;
    }
    // What is left of the weights' sum of squares is the squared error.
    const Floats scales = round_to_bf16(cross / squares), explained = scales * (cross + cross - scales * squares);
    for (int i = 0; i < kLanes; ++i) {
      if (explained[i] > most_explained) best = scales[i], most_explained = explained[i];
    }
  }
  return best;
}

void quantize_weights(const bf16* row, Size inputs, int bits, uint8_t* codes, float* scales) {
  using Narrow = uint8_t __attribute__((vector_size(kLanes)));
  const float reach = float(1 << (bits - 1));
  for (Size first = 0; first < inputs; first += kRun) {
    const Size size = lesser(kRun, inputs - first);
    float w[kRun] = {};
    bool finite = true;
    for (Size i = 0; i < size; ++i) {
      w[i] = __builtin_bit_cast(float, uint32_t(row[first + i]) << 16);
      finite &= (row[first + i] & 0x7f80) != 0x7f80;
    }
    const float scale = *scales++ = finite ? search_scale(w, reach) : __builtin_nanf("");
    uint8_t run[kRun] = {};
    for (Size i = 0; finite && i < kRun; i += kLanes) {
      const Floats code = nearest_within(load(w + i) / scale, -reach, reach - 1) + reach;
      store(run + i, __builtin_convertvector(__builtin_convertvector(code, Ints), Narrow));
    }
    __builtin_memcpy(codes + first, run, size);
  }
}

}  // namespace
}  // namespace kvbaton
