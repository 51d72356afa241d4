// A forward pass, recorded once as a list of ops and then run in one call. Shapes are checked as ops are recorded, and
// a batch before any op runs, so that the kernels need check nothing.
#pragma once

#include <functional>
#include <limits>
#include <memory>
#include <vector>

#include "buffer.h"
#include "cache_group.h"
#include "pass.h"
#include "routing.h"
#include "weights.h"

namespace kvbaton {

// Wherever an op takes a `factor` and a `residual`, it writes result * factor + residual. `residual` may be null.
class Program {
 public:
  Program(std::shared_ptr<Pool> pool, std::vector<CacheGroup> cache_groups, Size max_tokens);

  // ops/rows.cpp
  void embed(Matrix table, Size vocab_size, BufferPtr out);
  // Each row's [cosines, sines] times `magnitude`, for frequencies in turns per position.
  void angles(std::vector<double> frequencies, float magnitude, BufferPtr out);
  // Each run of `head_dim` columns is normalised alone. An empty `weight` is all ones.
  void rms_norm(BufferPtr x, Vector weight, float eps, Size head_dim, BufferPtr out);
  // Writes `x` from `column` on, and zeros after it. Converts the type, and selects rows, as the two buffers differ.
  void copy(BufferPtr x, Size column, BufferPtr out);
  // Reads `x` from `column` on.
  void scale_add(BufferPtr x, Size column, float factor, BufferPtr residual, BufferPtr out);
  // `gates` is as wide as `x`, or has one column.
  void gate(BufferPtr x, BufferPtr gates, Activation activation, BufferPtr out);
  void soft_cap(BufferPtr x, float cap, BufferPtr out);

  // ops/linear.cpp
  void linear(BufferPtr x, Matrix matrix, Vector bias, float factor, BufferPtr residual, BufferPtr out);
  // Each panel holds gates, and then what they gate.
  void glu(BufferPtr x, Matrix matrix, Vector bias, Activation activation, BufferPtr out);
  // Multiplies the rows of each of this rank's experts by its matrix. A rounded `out` makes it a GLU.
  // `biases` has one for each matrix, or none.
  void expert_linear(BufferPtr x, RoutingPtr routing, std::vector<Matrix> matrices, std::vector<Vector> biases,
                     Activation activation, BufferPtr out);
  // Copies each head's first `kept` columns, and multiplies the others by the head's own run of the matrix's outputs.
  void head_linear(BufferPtr x, Matrix matrix, Size heads, Size kept, BufferPtr out);

  // ops/attention.cpp. `layer` counts within the cache group.
  // Normalises and rotates the queries and keys, and writes the keys and values to the cache. `angles` may be null.
  // So may `queries`, if `qkv` has none. If it has nothing else, nothing is stored, and its rows may be selected ones.
  void store_kv(BufferPtr qkv, Vector q_norm, Vector k_norm, float eps, BufferPtr angles, Size group, Size layer,
                BufferPtr queries);
  // Unless it is `causal`, a token also sees the rest of its span. `sinks` may be empty. A head of `out` is as wide as
  // a value, which in a cache of latents is the end of the key.
  void attend(BufferPtr queries, Size group, Size layer, double scale, bool causal, Vector sinks, BufferPtr out);

  // ops/delta.cpp
  void gated_delta(BufferPtr qkv, BufferPtr ba, DeltaShape shape, Vector convolution, Vector a_log, Vector dt_bias,
                   Size group, Size layer, BufferPtr out);

  // ops/moe.cpp
  // Picks each token's experts by the router's `logits`, and copies its row of `x` to theirs.
  void dispatch(BufferPtr x, BufferPtr logits, RoutingPtr routing, Ranking ranking, BufferPtr out);
  // From every rank's rows side by side, takes each row's columns from the ranks that hold its expert.
  void assemble(BufferPtr x, RoutingPtr routing, std::vector<Piece> pieces, BufferPtr out);
  // Each token's weighted sum of its experts' rows.
  void combine(BufferPtr x, RoutingPtr routing, float factor, BufferPtr residual, BufferPtr out);

  void run(const std::vector<Span>& spans);

 private:
  void lay_out(Pass& pass) const;
  void check(const Buffer& buffer, bool rounded, bool selected, Size rows_per_token = 1) const;
  void check_residual(const BufferPtr& residual, const Buffer& out) const;
  const CacheGroup& cache_group(Size group, Size layer) const;
  const CacheGroup& cache_for(const Buffer* queries, Size group, Size layer) const;

  const std::shared_ptr<Pool> pool_;
  const Kernels& kernels_;
  const std::vector<CacheGroup> cache_groups_;
  const Size max_tokens_;
  Size vocab_size_ = std::numeric_limits<Size>::max();
  std::vector<std::function<void(const Pass&)>> ops_;
};

}  // namespace kvbaton
