// The way into and out of a mixture of experts. routing.h describes the rows in between.
#include <limits>
#include <numeric>
#include <span>

#include "../program.h"
#include "rows.h"
#include "scratch.h"

namespace kvbaton {
namespace {

using Choice = Routing::Choice;

constexpr float kNever = -std::numeric_limits<float>::infinity();

// Sets `best` to the indices of the highest ranks, in ascending order. Of equal ranks, the lower index wins.
void keep_best(const float* ranks, Size count, std::span<Choice> best) {
  // An insertion sort that keeps only the best. It picks distinct indices even among NaNs.
  const Size kept = Size(best.size());
  for (Size index = 0; index < count; ++index) {
    Size place = std::min(index, kept);
    for (; place > 0 && ranks[index] > ranks[best[place - 1].expert]; --place) {
      if (place < kept) best[place] = best[place - 1];
    }
    if (place < kept) best[place].expert = index;
  }
  std::ranges::sort(best, {}, &Choice::expert);
}

void choose_by_softmax(const Kernels& kernels, Size experts, const float* logits, std::span<Choice> chosen) {
  keep_best(logits, experts, chosen);
  const Size size = padded(experts);
  float* weights = scratch<float>(size);
  std::fill(std::copy_n(logits, experts, weights), weights + size, kNever);
  const float total = kernels.exponentiate(weights, kernels.peak(weights, size), 1, size, weights);
  for (Choice& choice : chosen) choice.weight = weights[choice.expert] / total;
}

void choose_by_sigmoid(const Kernels& kernels, Size experts, const Ranking& ranking, const float* logits,
                       std::span<Choice> chosen) {
  const Size size = padded(experts), each = experts / ranking.groups;
  float *scores = scratch<float>(2 * size + ranking.groups), *ranks = scores + size, *group_ranks = ranks + size;
  std::fill_n(scores, size, 1.f);
  kernels.gate({Activation::kSigmoid}, logits, scores, size, scores);
  for (Size expert = 0; expert < experts; ++expert) ranks[expert] = scores[expert] + ranking.bias.data[expert];

  for (Size group = 0; group < ranking.groups; ++group) {
    Choice two[2];
    keep_best(ranks + group * each, each, two);
    group_ranks[group] = ranks[group * each + two[0].expert] + ranks[group * each + two[1].expert];
  }
  std::vector<Choice> open(ranking.top_groups);
  keep_best(group_ranks, ranking.groups, open);
  for (Size group = 0; group < ranking.groups; ++group) {
    if (!std::ranges::binary_search(open, group, {}, &Choice::expert)) std::fill_n(ranks + group * each, each, kNever);
  }
  keep_best(ranks, experts, chosen);
  for (Choice& choice : chosen) choice.weight = scores[choice.expert];
}

// One token's experts, in ascending order, and their weights.
void choose(const Kernels& kernels, const Routing& routing, const Ranking& ranking, const float* logits,
            std::span<Choice> chosen) {
  const bool by_softmax = ranking.bias.empty();
  by_softmax ? choose_by_softmax(kernels, routing.experts, logits, chosen)
             : choose_by_sigmoid(kernels, routing.experts, ranking, logits, chosen);
  float total = 0;
  for (const Choice& choice : chosen) total += choice.weight;
  if (!by_softmax) total += 1e-20f;  // all the sigmoids may be 0
  for (Choice& choice : chosen) {
    if (routing.renormalise) choice.weight /= total;
    if (!ranking.scales.empty()) choice.weight *= ranking.scales.data[choice.expert];
  }
}

// Gives each choice its row, by a counting sort.
void group_by_expert(Routing& routing) {
  std::vector<Size> counts(routing.experts);
  for (Choice& choice : routing.choices) choice.row = counts[choice.expert]++;
  std::partial_sum(counts.begin(), counts.end(), routing.starts.begin() + 1);
  for (Choice& choice : routing.choices) choice.row += routing.starts[choice.expert];
  for (Size expert = 0; expert < routing.experts; ++expert) {
    if (counts[expert]) routing.routed[expert].fetch_add(counts[expert], std::memory_order_relaxed);
  }
}

std::span<Choice> choices_of(Routing& routing, Size token) {
  return std::span(routing.choices).subspan(token * routing.top_k, routing.top_k);
}

}  // namespace

void Program::dispatch(BufferPtr x, BufferPtr logits, RoutingPtr routing, Ranking ranking, BufferPtr out) {
  check(*x, true, out->selected);
  check(*logits, false, out->selected);
  check(*out, true, out->selected, routing->top_k);
  require(logits->width == routing->experts, "the router needs one logit for each expert");
  require(out->width == x->width, "the experts' input has the wrong width");
  for (const Vector& each : {ranking.bias, ranking.scales}) {
    require(each.empty() || each.size == padded(routing->experts),
            "the router needs one bias or scale for each expert");
  }
  require(ranking.bias.empty() || (ranking.top_groups > 0 && ranking.top_groups <= ranking.groups &&
                                   routing->experts % ranking.groups == 0 && routing->experts / ranking.groups >= 2),
          "the experts do not fall into groups of two or more");
  ops_.push_back([=, this](const Pass& pass) {
    const Size tokens = pass.count(*x);
    routing->choices.resize(tokens * routing->top_k);
    pass.each(tokens, routing->experts * routing->top_k, [&](Size token) {
      choose(kernels_, *routing, ranking, logits->row<float>(token), choices_of(*routing, token));
    });
    group_by_expert(*routing);
    pass.each(tokens, x->width * routing->top_k, [&](Size token) {
      for (const Choice& choice : choices_of(*routing, token)) {
        if (routing->owns(choice.expert))
          std::copy_n(x->row<bf16>(token), padded(x->width), out->row<bf16>(choice.row));
      }
    });
  });
}

void Program::assemble(BufferPtr x, RoutingPtr routing, std::vector<Piece> pieces, BufferPtr out) {
  check(*x, false, out->selected, routing->top_k);
  check(*out, out->rounded, x->selected, routing->top_k);
  for (const Piece& piece : pieces) {
    require(piece.width >= 0 && piece.from >= 0 && piece.from <= x->width - piece.width && piece.to >= 0 &&
                piece.to <= out->width - piece.width,
            "a rank's columns lie outside their tensor");
  }
  ops_.push_back([=](const Pass& pass) {
    routing->check_covers(pass.count(*x));
    pass.each_row(*out, [&](Size index) {
      const Choice& choice = routing->choices[index];
      with_row(*out, choice.row, [&](auto* to) {
        for (const Piece& piece : pieces) {
          if (choice.expert < piece.first_expert || choice.expert >= piece.stop_expert) continue;
          convert(x->row<float>(choice.row) + piece.from, piece.width, to + piece.to);
        }
        std::fill(to + out->width, to + padded(out->width), 0);
      });
    });
  });
}

void Program::combine(BufferPtr x, RoutingPtr routing, float factor, BufferPtr residual, BufferPtr out) {
  check(*x, false, out->selected, routing->top_k);
  check(*out, false, x->selected);
  check_residual(residual, *out);
  require(out->width == x->width, "the experts' output has the wrong width");
  ops_.push_back([=](const Pass& pass) {
    routing->check_covers(pass.count(*x));
    const Size width = out->width;
    pass.each(pass.count(*out), width * routing->top_k, [&](Size token) {
      float* sum = scratch<float>(width);
      std::fill_n(sum, width, 0.f);
      for (const Choice choice : choices_of(*routing, token)) {
        const float* term = x->row<float>(choice.row);
        for (Size i = 0; i < width; ++i) sum[i] += choice.weight * term[i];
      }
      write_scaled(sum, factor, residual.get(), *out, token);
    });
  });
}

}  // namespace kvbaton
