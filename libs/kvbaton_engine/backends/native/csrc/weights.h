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

  Vector plus(float offset) const {
    if (offset == 0) return *this;
    auto sums = std::make_shared<std::vector<float>>(data, data + size);
    for (float& sum : *sums) sum += offset;
    return {sums->data(), size, sums};
  }
};

struct Matrix {
  WeightFormat format;
  const void* data;  // [panel][pair][kPanel][2]
  Owner owner;
  Size panels, pairs;
  // For kFp8 only.
  Vector scales = {};  // [panel][block][kPanel]
  Size block_pairs = 0;

  Size panel_elements() const { return pairs * 2 * kPanel; }
  Size panel_bytes() const { return panel_elements() * (format == WeightFormat::kFp8 ? sizeof(fp8) : sizeof(bf16)); }
  Size panel_scales() const { return format == WeightFormat::kFp8 ? ceil_div(pairs, block_pairs) * kPanel : 0; }
};

}  // namespace kvbaton
