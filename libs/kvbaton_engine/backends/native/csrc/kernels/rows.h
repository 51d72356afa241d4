// Kernels that work along one row.
#pragma once

#include "simd.h"

namespace kvbaton {
namespace {

KVBATON_INLINE float inverse_rms(const float* x, float eps, Size count, Size size) {
  Sum squares{};
  squares.add(size, [&](Size i) { return load(x + i) * load(x + i); });
  return 1.f / __builtin_sqrtf(squares.total() / float(count) + eps);
}

void rms_norm(const float* x, const float* weight, float eps, Size count, Size size, bf16* out) {
  const float scale = inverse_rms(x, eps, count, size);
  for (Size i = 0; i < size; i += kLanes) store_bf16(out + i, load(x + i) * scale * load(weight + i));
}

void prepare_head(const float* x, const float* norm, float eps, const float* angles, Size rotary, Size size,
                  bf16* out) {
  const float scale = norm ? inverse_rms(x, eps, size, size) : 1.f;
  auto normed = [&](Size i) { return norm ? load(x + i) * scale * load(norm + i) : load(x + i); };
  for (Size i = rotary / kLanes * kLanes; i < size; i += kLanes) store_bf16(out + i, normed(i));

  // Dimension i turns with dimension half + i.
  const Size half = rotary / 2;
  if (half >= kLanes) {
    for (Size next = 0; next < half; next += kLanes) {
      const Size i = lesser(next, half - kLanes);  // the last vector may overlap the one before
      const Floats a = normed(i), b = normed(half + i), cosines = load(angles + i), sines = load(angles + half + i);
      store_bf16(out + i, a * cosines - b * sines);
      store_bf16(out + half + i, b * cosines + a * sines);
    }
  } else if (half > 0) {
    float before[2 * kLanes], after[2 * kLanes];
    for (Size i = 0; i < rotary; i += kLanes) store(before + i, normed(i)), store(after + i, normed(i));
    for (Size i = 0; i < half; ++i) {
      after[i] = before[i] * angles[i] - before[half + i] * angles[half + i];
      after[half + i] = before[half + i] * angles[i] + before[i] * angles[half + i];
    }
    for (Size i = 0; i < rotary; i += kLanes) store_bf16(out + i, load(after + i));
  }
}

float peak(const float* x, Size size) {
  Floats most = splat(-kInfinity);
  for (Size i = 0; i < size; i += kLanes) most = larger(load(x + i), most);
  return largest(most);
}

float exponentiate(const float* x, float peak, float scale, Size size, float* out) {
  Sum sum{};
  sum.add(size, [&](Size i) {
    const Floats weight = exp_nonpositive((load(x + i) - peak) * scale);
    store(out + i, weight);
    return weight;
  });
  return sum.total();
}

}  // namespace
}  // namespace kvbaton
