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

// One token's experts, in ascending order, and their softmax weights. Of equal logits, the lower index wins.
void choose(const Kernels& kernels, const Routing& routing, const float* logits, std::span<Choice> chosen) {
  // An insertion sort that keeps only the best. It picks distinct experts even among NaNs.
  const Size top_k = routing.top_k;
  for (Size expert = 0; expert < routing.experts; ++expert) {
    Size place = std::min(expert, top_k);
    for (; place > 0 && logits[expert] > logits[chosen[place - 1].expert]; --place) {
      if (place < top_k) chosen[place] = chosen[place - 1];
    }
    if (place < top_k) chosen[place].expert = expert;
  }
  std::ranges::sort(chosen, {}, &Choice::expert);

  const Size size = padded(routing.experts);
  float* weights = scratch<float>(size);
  std::fill(std::copy_n(logits, routing.experts, weights), weights + size, -std::numeric_limits<float>::infinity());
  const float total = kernels.exponentiate(weights, kernels.peak(weights, size), 1, size, weights);
  float chosen_total = 0;
  for (Choice& choice : chosen) chosen_total += choice.weight = weights[choice.expert] / total;
  if (routing.renormalise) {
    for (Choice& choice : chosen) choice.weight /= chosen_total;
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

void Program::dispatch(BufferPtr x, BufferPtr logits, RoutingPtr routing, BufferPtr out) {
  check(*x, true, out->selected);
  check(*logits, false, out->selected);
  check(*out, true, out->selected, routing->top_k);
  require(logits->width == routing->experts, "the router needs one logit for each expert");
  require(out->width == x->width, "the experts' input has the wrong width");
  ops_.push_back([=, this](const Pass& pass) {
    const Size tokens = pass.count(*x);
    routing->choices.resize(tokens * routing->top_k);
    pass.each(tokens, routing->experts * routing->top_k,
              [&](Size token) { choose(kernels_, *routing, logits->row<float>(token), choices_of(*routing, token)); });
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
