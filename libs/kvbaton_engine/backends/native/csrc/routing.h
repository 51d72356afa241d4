// Which experts the tokens of a pass go to, in one layer.
//
// Inside the layer, a buffer has a row for each pair of a token and one of its experts. The rows are sorted by expert
// and then by token, on every rank alike. A rank computes only the rows of its own experts.
#pragma once

#include <atomic>
#include <memory>
#include <vector>

#include "weights.h"

namespace kvbaton {

struct Routing {
  struct Choice {
    Size expert, row;
    float weight;
  };

  Routing(Size experts, Size top_k, bool renormalise, Size first_own, Size own)
      : experts(experts), top_k(top_k), renormalise(renormalise), first_own(first_own), own(own) {
    require(top_k > 0 && top_k <= experts, "top_k must be from 1 to the number of experts");
    require(first_own >= 0 && own > 0 && own <= experts - first_own, "a rank's experts are out of range");
    starts.resize(experts + 1);
    routed = std::vector<std::atomic<int64_t>>(experts);
  }

  Routing(const Routing&) = delete;

  bool owns(Size expert) const { return expert >= first_own && expert < first_own + own; }
  void check_covers(Size rows) const { require(starts.back() == rows, "the tokens of this pass were not dispatched"); }
  // Tokens routed to each expert in all passes so far. Any thread may ask.
  std::vector<int64_t> load() const { return {routed.begin(), routed.end()}; }

  const Size experts, top_k;
  const bool renormalise;  // a token's weights add up to 1 over its own experts, not over all
  const Size first_own, own;

  std::vector<Choice> choices;  // [token][top_k], each token's in ascending order of expert
  std::vector<Size> starts;     // the first row of each expert, and then the number of rows
  std::vector<std::atomic<int64_t>> routed;
};
using RoutingPtr = std::shared_ptr<Routing>;

// How a token's experts are picked and weighted. models/ops.py defines both ways.
struct Ranking {
  Vector bias;  // if it is empty, by a softmax; or else by sigmoids, among the best `top_groups` of `groups`
  Size groups, top_groups;
  Vector scales;  // on each expert's weight; may be empty
};

// Columns that one rank computed, in the rows of the experts from `first_expert` to `stop_expert`.
struct Piece {
  Size first_expert, stop_expert;
  Size from, to, width;  // their first column in the input and in the output
};

}  // namespace kvbaton
