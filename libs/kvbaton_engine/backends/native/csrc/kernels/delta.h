// The causal convolution and the gated delta rule. Tokens are taken one at a time, so no chunking can change a bit.
//
// The columns of a state never meet. So all of a run's tokens pass over one strip of columns while it stays in the
// first-level cache, and then over the next. Every product and every addition is rounded by itself.
#pragma once

#include "activations.h"

namespace kvbaton {
namespace {

constexpr int kStripVectors = kStrip / kLanes;

// A sum down the rows of a strip. The even rows and the odd rows each make a chain, and the two are added at the end.
struct StripSum {
  Floats chains[2][kStripVectors] = {};

  KVBATON_INLINE Floats total(int vector) const { return chains[0][vector] + chains[1][vector]; }
};

// Calls visit(row, its parity, vector, offset) for each vector of a strip.
template <class Visit>
KVBATON_INLINE void each_in_strip(Size rows, Visit visit) {
  for (Size first = 0; first < rows; first += 4) {
    KVBATON_UNROLL for (int i = 0; i < 4; ++i) {
      KVBATON_UNROLL for (int v = 0; v < kStripVectors; ++v) {
        visit(first + i, i % 2, v, (first + i) * kStrip + v * kLanes);
      }
    }
  }
}

// Writes silu(convolution) of each token's [query, key, values] to `mixed`, and moves the tail on.
KVBATON_INLINE void convolve(const DeltaRun& r, Size channels, float* window, float* mixed) {
  const Size values = channels - 2 * r.key_dim, tail = (r.taps - 1) * channels, tail_at = r.key_dim * values;
  auto copy = [](const float* from, Size size, float* to) {
    for (Size i = 0; i < size; i += kLanes) store(to + i, load(from + i));
  };
  copy(r.before + tail_at, tail, window);
  for (Size t = 0; t < r.tokens; ++t) {
    float* row = window + tail + t * channels;
    copy(r.query + t * r.qkv_stride, r.key_dim, row);
    copy(r.key + t * r.qkv_stride, r.key_dim, row + r.key_dim);
    copy(r.values + t * r.qkv_stride, values, row + 2 * r.key_dim);
  }
  copy(window + r.tokens * channels, tail, r.after + tail_at);

  for (Size row = 0; row < r.tokens * channels; row += channels) {
    for (Size i = 0; i < channels; i += kLanes) {
      Floats sum = {};
      for (Size at = i; at < r.taps * channels; at += channels)
        sum += load(r.convolution + at) * load(window + row + at);
      store(mixed + row + i, times_sigmoid(sum, sum));
    }
  }
}

KVBATON_INLINE void scale_to_length(float* x, Size size, float length) {
  Sum squares{};
  squares.add(size, [&](Size i) { return load(x + i) * load(x + i); });
  const float scale = length / __builtin_sqrtf(squares.total() + 1e-6f);
  for (Size i = 0; i < size; i += kLanes) store(x + i, load(x + i) * scale);
}

// For each token, how much of one value head's state is kept, and how much of the new value is taken in.
struct DeltaGates {
  float decays[kDeltaRun] = {}, betas[kDeltaRun] = {};

  KVBATON_INLINE DeltaGates(const DeltaRun& r, Size head) {
    for (Size t = 0; t < r.tokens; ++t) betas[t] = r.b[t * r.ba_stride + head], decays[t] = r.a[t * r.ba_stride + head];
    const Floats a_log = splat(r.a_log[head]), small = exp_nonpositive(minus_magnitude(a_log));
    const Floats rate = a_log < 0.f ? small : 1.f / small;
    for (Size t = 0; t < r.tokens; t += kLanes) {
      store(betas + t, times_sigmoid(splat(1), load(betas + t)));
      store(decays + t, exp_nonpositive(-rate * softplus(load(decays + t) + r.dt_bias[head])));
    }
  }
};

// Takes the run's tokens over the strip that begins at `column` of the value heads.
KVBATON_INLINE void update_strip(const DeltaRun& r, const DeltaGates& gates, const float* mixed, Size channels,
                                 Size column) {
  const Size rows = r.key_dim;
  const float* from = r.before + column * rows;
  float* const to = r.after + column * rows;

  StripSum recalled;  // key @ state, before the state's decay
  each_in_strip(rows, [&](Size row, int parity, int v, Size at) {
    if (v == 0) __builtin_prefetch(from + rows * kStrip + at, 0, 2), __builtin_prefetch(to + rows * kStrip + at, 1, 2);
    recalled.chains[parity][v] += load(from + at) * mixed[rows + row];
  });
  for (Size t = 0; t < r.tokens; ++t, from = to) {
    const float *query = mixed + t * channels, *key = query + rows, *value = key + rows + column;
    const float* next_key = t + 1 < r.tokens ? key + channels : key;
    const float decay = gates.decays[t];
    Floats change[kStripVectors];
    KVBATON_UNROLL for (int v = 0; v < kStripVectors; ++v) {
      change[v] = (load(value + v * kLanes) - recalled.total(v) * decay) * gates.betas[t];
    }
    // One sweep updates the strip, reads it for this token's query, and reads it for the next token's key.
    StripSum result;
    recalled = {};
    each_in_strip(rows, [&](Size row, int parity, int v, Size at) {
      const Floats state = load(from + at) * decay + change[v] * key[row];
      result.chains[parity][v] += state * query[row];
      recalled.chains[parity][v] += state * next_key[row];
      store(to + at, state);
    });
    KVBATON_UNROLL for (int v = 0; v < kStripVectors; ++v) {
      store(r.out + t * r.out_stride + column + v * kLanes, result.total(v));
    }
  }
}

void gated_delta(const DeltaRun& run, float* room) {
  const DeltaRun r = run;  // a copy, which the stores below cannot alias
  const Size channels = 2 * r.key_dim + r.value_heads * r.value_dim;
  float* const mixed = room;
  convolve(r, channels, room + kDeltaRun * channels, mixed);
  for (Size t = 0; t < r.tokens; ++t) {
    scale_to_length(mixed + t * channels, r.key_dim, 1 / __builtin_sqrtf(float(r.key_dim)));
    scale_to_length(mixed + t * channels + r.key_dim, r.key_dim, 1);
  }
  for (Size head = 0; head < r.value_heads; ++head) {
    const DeltaGates gates(r, head);
    for (Size i = 0; i < r.value_dim; i += kStrip) update_strip(r, gates, mixed, channels, head * r.value_dim + i);
  }
}

}  // namespace
}  // namespace kvbaton
