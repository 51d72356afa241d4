#include "sampler.h"

#include <algorithm>
#include <array>
#include <limits>
#include <numeric>

#include "scalar.h"

namespace kvbaton {
namespace {

constexpr float kMasked = -std::numeric_limits<float>::infinity();
// Edited logits stay within this, so that their differences are finite.
constexpr double kLogitLimit = 1e38;
// Temperatures are taken within this factor of 1; below, a draw is greedy.
constexpr double kTemperatureLimit = 1e30;
const Score kNoScore{std::numeric_limits<float>::quiet_NaN(), {}};

// Orders tokens by logit, and equal ones by falling id. No two are equal, so any selection algorithm gives one result.
using Rank = uint64_t;

Rank rank(float logit, Size token) {
  const auto bits = std::bit_cast<uint32_t>(logit + 0.f);  // -0 becomes 0
  return Rank(bits >> 31 ? ~bits : bits | 0x80000000) << 32 | ~uint32_t(token);
}
int32_t token_of(Rank rank) { return int32_t(~uint32_t(rank)); }

// Weights are at most 1. As integers, they add up to the same in any order.
int64_t mass(float weight) { return int64_t(weight * 0x1p39f); }

// SplitMix64's step and finaliser.
uint64_t hash(uint64_t key, uint64_t value) {
  uint64_t x = key + (value + 1) * 0x9e3779b97f4a7c15;
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

// One thread's copy of a row, on its way from logits to weights.
class Row {
 public:
  // Null if the row is not finite.
  static Row* load(const Kernels& kernels, std::span<const float> logits) {
    thread_local Row row;
    row.kernels_ = &kernels;
    row.size_ = Size(logits.size());
    row.logits_.assign(logits.begin(), logits.end());
    row.logits_.resize(padded(row.size_), kMasked);
    row.weights_.resize(row.logits_.size());
    uint32_t overflow = 0;  // an exponent of all ones carries into the sign
    for (float logit : logits) overflow |= (std::bit_cast<uint32_t>(logit) & 0x7f800000) + 0x00800000;
    return overflow >> 31 ? nullptr : &row;
  }

  std::optional<int32_t> sample(const Draw& draw) {
    if (!edit(draw)) return std::nullopt;
    if (is_greedy(draw)) return likeliest();
    filter(draw);
    return gumbel_argmax(hash(hash(hash(hash(0, draw.seed), draw.choice), draw.position), draw.noise));
  }

  void distribution(const Draw& draw, std::span<float> out) {
    if (!edit(draw)) return;
    if (is_greedy(draw)) {
      out[likeliest()] = 1;
      return;
    }
    filter(draw);
    const double total = std::accumulate(weights_.begin(), weights_.end(), 0.0);
    for (Size token = 0; token < size_; ++token) out[token] = float(weights_[token] / total);
  }

  Score score(Size token, Size top) {
    peak_ = kernels_->peak(logits_.data(), padded(size_));
    return log_softmax(1, token, top);
  }

  // Under the distribution that the draw samples from. If the draw changes nothing, these are the row's own bits.
  Score score(const Draw& draw, Size token, Size top) {
    if (!edit(draw)) return kNoScore;
    if (is_greedy(draw)) {
      const int32_t only = likeliest();
      std::fill(logits_.begin(), logits_.end(), kMasked);
      logits_[only] = peak_;
      return log_softmax(1, token, top);
    }
    filter(draw);
    for (Size id = 0; id < size_; ++id) logits_[id] = weights_[id] > 0 ? logits_[id] : kMasked;
    return log_softmax(scale_of(draw), token, top);
  }

 private:
  static bool is_greedy(const Draw& draw) { return draw.temperature < 1 / kTemperatureLimit; }
  static float scale_of(const Draw& draw) { return float(1 / std::min(draw.temperature, kTemperatureLimit)); }

  // Of the logits times `scale`, at `token` and at the `top` likeliest tokens that are not masked.
  Score log_softmax(float scale, Size token, Size top) {
    const double log_total = logarithm(exponentiate(scale));
    auto logprob = [&](Size id) { return float((double(logits_[id]) - peak_) * scale - log_total); };
    Score score{logprob(token), {}};
    if (top == 0) return score;
    find_top(top);
    std::sort(ranks_.begin(), ranks_.end(), std::greater());
    for (Rank rank : ranks_) score.second.emplace_back(token_of(rank), logprob(token_of(rank)));
    return score;
  }

  int32_t likeliest() const { return int32_t(std::find(logits_.begin(), logits_.end(), peak_) - logits_.begin()); }

  float exponentiate(float scale) {
    return kernels_->exponentiate(logits_.data(), peak_, scale, padded(size_), weights_.data());
  }

  // Applies the penalties, the bias and the masks. False if no token is left.
  bool edit(const Draw& draw) {
    auto limited = [](double x) { return std::clamp(x, -kLogitLimit, kLogitLimit); };
    const double repetition = std::clamp(draw.repetition_penalty, 1e-200, 1e200);
    for (auto [token, count] : draw.seen) {
      double logit = logits_[token];
      logit = limited(logit > 0 ? logit / repetition : logit * repetition);
      if (count > 0) logit -= limited(draw.frequency_penalty) * double(count) + limited(draw.presence_penalty);
      logits_[token] = float(limited(logit));
    }
    for (auto [token, bias] : draw.bias) logits_[token] = float(limited(logits_[token] + bias));
    for (int64_t token : draw.banned) logits_[token] = kMasked;
    if (draw.allowed) {
      for (size_t word = 0; word < logits_.size() / 32; ++word) {
        uint32_t masked = word < draw.allowed->size() ? ~(*draw.allowed)[word] : ~0u;
        for (; masked; masked &= masked - 1) logits_[word * 32 + std::countr_zero(masked)] = kMasked;
      }
    }
    peak_ = kernels_->peak(logits_.data(), padded(size_));
    return peak_ > kMasked;
  }

  // Leaves each token's weight relative to the likeliest, and 0 for those that a filter drops.
  void filter(const Draw& draw) {
    exponentiate(scale_of(draw));
    if (draw.top_k > 0 && draw.top_k < size_) keep_top_weights(draw.top_k);
    if (draw.top_p < 1) keep_nucleus(draw.top_p);
    if (draw.min_p > 0) drop_below(float(draw.min_p));
  }

  // Leaves the `count` highest in `ranks_`, in no order. Nearly all tokens are turned away by one comparison.
  void find_top(Size count) {
    ranks_.clear();
    float bar = kMasked;
    auto prune = [&] {
      std::nth_element(ranks_.begin(), ranks_.begin() + count - 1, ranks_.end(), std::greater());
      ranks_.resize(count);
      bar = logits_[token_of(ranks_.back())];
    };
    const float* logits = logits_.data();
    for (Size token = 0, size = size_; token < size; ++token) {
      if (logits[token] <= bar) [[likely]]
        continue;
      ranks_.push_back(rank(logits[token], token));
      if (Size(ranks_.size()) >= 2 * count + 64) prune();
    }
    if (Size(ranks_.size()) > count) prune();
  }

  void keep_top_weights(Size count) {
    find_top(count);
    spare_.assign(weights_.size(), 0.f);
    for (Rank rank : ranks_) spare_[token_of(rank)] = weights_[token_of(rank)];
    weights_.swap(spare_);
  }

  // Keeps the fewest likeliest tokens that hold `share` of the mass. A histogram of the weights finds the bucket in
  // which they end, and only that bucket's tokens are ranked.
  void keep_nucleus(double share) {
    constexpr int kShift = 19;  // 16 buckets to each power of two
    auto bucket_of = [](float weight) { return std::bit_cast<int32_t>(weight) >> kShift; };
    std::array<int64_t, (std::bit_cast<int32_t>(1.f) >> kShift) + 1> buckets{};
    int64_t total = 0;
    for (float weight : weights_) {
      if (const int64_t own = mass(weight)) buckets[bucket_of(weight)] += own, total += own;
    }
    int64_t wanted = std::clamp<int64_t>(int64_t(std::ceil(share * double(total))), 1, total);
    int32_t edge = bucket_of(1);
    for (; buckets[edge] < wanted; --edge) wanted -= buckets[edge];

    ranks_.clear();
    const float* weights = weights_.data();
    for (Size token = 0, size = size_; token < size; ++token) {
      if (bucket_of(weights[token]) == edge) [[unlikely]]
        ranks_.push_back(rank(logits_[token], token));
    }
    // Bisects for the last token to keep: all before `first` are in, and all from `last` on are out.
    auto first = ranks_.begin(), last = ranks_.end();
    while (last - first > 1) {
      const auto middle = first + (last - first) / 2;
      std::nth_element(first, middle, last, std::greater());
      int64_t upper = 0;
      for (auto each = first; each != middle; ++each) upper += mass(weights_[token_of(*each)]);
      if (upper >= wanted) {
        last = middle;
      } else {
        wanted -= upper;
        first = middle;
      }
    }
    for (; last != ranks_.end(); ++last) weights_[token_of(*last)] = 0;
    drop_below(std::bit_cast<float>(edge << kShift));
  }

  void drop_below(float least) {
    for (float& weight : weights_) weight = weight < least ? 0 : weight;
  }

  // The argmax of logit plus Gumbel noise is that of weight / -ln(1 - u), for u uniform. As -ln(1 - u) >= u, few tokens
  // need the logarithm. With 52 bits in u, even the rarest of a large vocabulary's tokens win their share.
  int32_t gumbel_argmax(uint64_t key) const {
    int32_t winner = 0;
    double best = 0;
    for (Size token = 0; token < size_; ++token) {
      const double weight = weights_[token];
      if (weight == 0) continue;
      const double u = double(int64_t(hash(key, token) >> 11 | 1)) * 0x1p-53;
      if (weight <= best * u) continue;
      if (const double speed = weight / -logarithm(1 - u); speed > best) best = speed, winner = int32_t(token);
    }
    return winner;
  }

  const Kernels* kernels_ = nullptr;
  Size size_ = 0;
  float peak_ = 0;
  std::vector<float> logits_, weights_, spare_;  // padded
  std::vector<Rank> ranks_;
};

}  // namespace

Sampler::Sampler(std::shared_ptr<Pool> pool, BufferPtr logits, Size rows) : pool_(pool), logits_(logits), rows_(rows) {
  require(!logits->rounded, "logits must be fp32");
  require_below(rows, logits->capacity + 1, "row count");
}

void Sampler::check(const Draw& draw) const {
  require_below(draw.row, rows_, "row");
  require(draw.temperature >= 0, "temperature must be at least 0");
  require(draw.top_p > 0 && draw.top_p <= 1, "top_p must be in (0, 1]");
  require(draw.min_p >= 0 && draw.min_p <= 1, "min_p must be in [0, 1]");
  require(draw.seen.empty() || draw.repetition_penalty > 0, "repetition_penalty must be above 0");
  require(!std::isnan(draw.presence_penalty) && !std::isnan(draw.frequency_penalty), "a penalty is NaN");
  for (auto [token, count] : draw.seen) require_below(token, logits_->width, "seen token id");
  for (int64_t token : draw.banned) require_below(token, logits_->width, "banned token id");
  for (auto [token, bias] : draw.bias) {
    require_below(token, logits_->width, "logit_bias token id");
    require(!std::isnan(bias), "a logit_bias is NaN");
  }
}

std::vector<std::optional<int32_t>> Sampler::sample(const std::vector<Draw>& draws) const {
  for (const Draw& draw : draws) check(draw);
  std::vector<std::optional<int32_t>> tokens(draws.size());
  Pool::Turn(*pool_).run(Size(draws.size()), [&](Size i) {
    if (Row* loaded = Row::load(pool_->kernels, row(draws[i].row))) tokens[i] = loaded->sample(draws[i]);
  });
  return tokens;
}

void Sampler::distribution(const Draw& draw, std::span<float> out) const {
  check(draw);
  require(Size(out.size()) == logits_->width, "the distribution has the wrong width");
  std::fill(out.begin(), out.end(), 0.f);
  Pool::Turn(*pool_).run(1, [&](Size) {
    if (Row* loaded = Row::load(pool_->kernels, row(draw.row))) loaded->distribution(draw, out);
  });
}

std::vector<Score> Sampler::score(const std::vector<Question>& questions) const {
  for (const Question& question : questions) {
    require_below(question.row, rows_, "row");
    require_below(question.token, logits_->width, "token id");
    require_below(question.top, int64_t(1) << 32, "top");
    if (question.draw) check(*question.draw);
  }
  std::vector<Score> scores(questions.size(), kNoScore);
  Pool::Turn(*pool_).run(Size(questions.size()), [&](Size i) {
    const auto& [index, token, top, draw] = questions[i];
    if (Row* loaded = Row::load(pool_->kernels, row(index)))
      scores[i] = draw ? loaded->score(*draw, token, top) : loaded->score(token, top);
  });
  return scores;
}

}  // namespace kvbaton
