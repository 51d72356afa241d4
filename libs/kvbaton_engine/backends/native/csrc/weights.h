// Views of packed weights. packing.py lays them out.
#pragma once

#include <memory>
#include <vector>

#include "scalar.h"

namespace kvbaton {

// Keeps alive the memory that a view points into.
using Owner = std::shared_ptr<const void>;

// Padded as a row is. Empty where a model has none.
struct Vector {
  const float* data = nullptr;
  Size size = 0;
  Owner owner = {};

  bool empty() const { return size == 0; }
  // Null if it is empty.
  const float* from(Size index) const { return empty() ? nullptr : data + index; }

  static Vector ones(Size size) {
    auto ones = std::make_shared<std::vector<float>>(size, 1.f);
    return {ones->data(), size, ones};
  }

  Vector plus(float offset) const {
    if (offset == 0) return *this;
    auto sums = std::make_shared<std::vector<float>>(data, data + size);
    for (float& sum : *sums) sum += offset;
    return {sums->data(), size, sums};
  }
};

struct Matrix {
  Panel first;  // in each of its arrays, the other panels follow
  Size panels;
  const int32_t* order;  // the input that each column multiplies, padding included; null if they are in order
  Owner owner;

  bool integer() const { return first.format == WeightFormat::kInt8 || first.format == WeightFormat::kInt4; }
  bool takes(Size inputs) const { return first.pairs == ceil_div(integer() ? padded(inputs) : inputs, 2); }
  bool needs_widening() const { return first.format == WeightFormat::kFp8 || first.format == WeightFormat::kMxfp4; }
  Size bits() const {
    if (first.format == WeightFormat::kBf16) return 16;
    return first.format == WeightFormat::kInt4 || first.format == WeightFormat::kMxfp4 ? 4 : 8;
  }
  Size scale_bytes() const { return first.format == WeightFormat::kMxfp4 ? 1 : first.bf16_scales ? 2 : 4; }
  Size panel_elements() const { return first.pairs * 2 * kPanel; }
  Size blocks() const { return ceil_div(first.pairs, first.block_pairs); }

  Panel panel(Size index) const {
    Panel panel = first;
    panel.values = static_cast<const char*>(first.values) + index * panel_elements() * bits() / 8;
    if (panel.scales) panel.scales = static_cast<const char*>(first.scales) + index * blocks() * kPanel * scale_bytes();
    if (panel.zeros) panel.zeros += index * blocks() * kPanel;
    return panel;
  }

  // The values that one output's first `inputs` weights stand for. Not for what needs widening.
  void read_row(Size output, Size inputs, float* to) const {
    const Panel p = panel(output / kPanel);
    const Size column = output % kPanel, width = bits();
    for (Size i = 0; i < inputs; ++i) {
      const uint32_t word = static_cast<const uint32_t*>(p.values)[i * width / 32 * kPanel + column];
      if (integer()) {
        const Size block = i / (2 * p.block_pairs) * kPanel + column;
        const int code = width == 8 ? word >> i % 4 * 8 & 0xff : word >> (i % 4 * 8 + (i & 4)) & 0xf;
        const float scale = p.bf16_scales ? to_float(static_cast<const bf16*>(p.scales)[block])
                                          : static_cast<const float*>(p.scales)[block];
        to[i] = float(code - (p.zeros ? p.zeros[block] : 1 << (width - 1))) * scale;
      } else {
        to[i] = to_float(bf16(word >> i % 2 * 16));
      }
    }
  }
};

}  // namespace kvbaton
