// Activation functions, and the kernels that apply one to a row.
#pragma once

#include "simd.h"

namespace kvbaton {
namespace {

KVBATON_INLINE Floats minus_magnitude(Floats x) { return (Floats)((Words)x | 0x80000000); }

// x * sigmoid(z)
KVBATON_INLINE Floats times_sigmoid(Floats x, Floats z) {
  Floats decay = exp_nonpositive(minus_magnitude(z));
  return (z < 0.f ? x * decay : x) / (decay + 1.f);
}

// log(1 + exp(x)), which is max(x, 0) + 2 atanh(e / (2 + e)) with e = exp(-|x|).
KVBATON_INLINE Floats softplus(Floats x) {
  const Floats e = exp_nonpositive(minus_magnitude(x)), s = e / (e + 2.f);
  Floats series = {};
  KVBATON_UNROLL for (int n = 15; n > 0; n -= 2) series = series * (s * s) + 2.f / float(n);
  return larger(x, Floats{}) + s * series;
}

// activation(gate) * x
KVBATON_INLINE Floats gated(const Activation& activation, Floats gate, Floats x) {
  switch (activation.kind) {
    case Activation::kSilu:
      return times_sigmoid(gate, gate) * x;
    case Activation::kGeluTanh:
      // (1 + tanh(u)) / 2 is sigmoid(2u), and here u = sqrt(2 / pi) * (gate + 0.044715 gate^3).
      return times_sigmoid(gate, (gate + gate * gate * gate * 0.044715f) * 1.59576912f) * x;
    case Activation::kSigmoid:
      return times_sigmoid(x, gate);
    case Activation::kClampedSwiglu:
      const Floats limit = splat(activation.limit);
      gate = gate > limit ? limit : gate;
      x = x > limit ? limit : x < -limit ? -limit : x;
      return times_sigmoid(gate, gate * activation.alpha) * (x + 1.f);
  }
  __builtin_unreachable();
}

void gate(Activation activation, const float* gates, const float* x, Size size, float* out) {
  for (Size i = 0; i < size; i += kLanes) store(out + i, gated(activation, load(gates + i), load(x + i)));
}

// tanh |u| is (1 - e) / (1 + e), with e = exp(-2 |u|).
void soft_cap(const float* x, float cap, Size size, float* out) {
  const float factor = 2 / cap;
  for (Size i = 0; i < size; i += kLanes) {
    const Floats value = load(x + i), e = exp_nonpositive(minus_magnitude(value * factor));
    const Floats magnitude = (1.f - e) / (1.f + e) * cap;
    store(out + i, value < 0.f ? -magnitude : magnitude);
  }
}

}  // namespace
}  // namespace kvbaton
