// Picks and scores tokens from rows of logits, which it never changes. backends/base.py says what a draw means.
#pragma once

#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "buffer.h"
#include "pool.h"

namespace kvbaton {

struct Draw {
  int64_t row;
  uint64_t seed, choice, position, noise;
  double temperature;
  int64_t top_k;
  double top_p, min_p, repetition_penalty, presence_penalty, frequency_penalty;
  std::vector<std::pair<int64_t, int64_t>> seen;  // token id, count in the output
  std::vector<std::pair<int64_t, double>> bias;
  std::optional<std::vector<uint32_t>> allowed;  // tokens past its end are masked
  std::vector<int64_t> banned;
};

struct Question {
  int64_t row, token, top;
  std::optional<Draw> draw;  // score under the distribution that this samples from, and not under the row's own
};
using Candidate = std::pair<int32_t, float>;             // token id, logprob
using Score = std::pair<float, std::vector<Candidate>>;  // NaN and no candidates if the row is not finite

// The first `rows` rows of an fp32 buffer.
class Sampler {
 public:
  Sampler(std::shared_ptr<Pool> pool, BufferPtr logits, Size rows);

  std::vector<std::optional<int32_t>> sample(const std::vector<Draw>& draws) const;
  void distribution(const Draw& draw, std::span<float> out) const;
  std::vector<Score> score(const std::vector<Question>& questions) const;

 private:
  void check(const Draw& draw) const;
  std::span<const float> row(Size index) const { return {logits_->row<float>(index), size_t(logits_->width)}; }

  const std::shared_ptr<Pool> pool_;
  const BufferPtr logits_;
  const Size rows_;
};

}  // namespace kvbaton
