// All that depends on the operating system or the processor, the kernels aside.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "kernels.h"

namespace kvbaton {

struct InstructionSet {
  std::string name;
  const Kernels* kernels;
};

// Those that this processor has, fastest first.
std::vector<InstructionSet> instruction_sets();

// Tells the processor that this thread is spinning.
void relax();

// While it lives, this thread rounds to nearest and takes denormals as zero. VDPBF16PS always does both.
class FloatMode {
 public:
  FloatMode();
  ~FloatMode();
  FloatMode(const FloatMode&) = delete;

 private:
  uint64_t saved_;
};

// Page-aligned memory.
class Mapping {
 public:
  // Zeros, which cost nothing until they are touched.
  explicit Mapping(size_t bytes);
  // The start of a file, shared with all who map it.
  Mapping(int descriptor, size_t bytes);
  ~Mapping();
  Mapping(const Mapping&) = delete;

  template <class T>
  T* as() const {
    return static_cast<T*>(data_);
  }

 private:
  void* data_;
  size_t bytes_;
};

}  // namespace kvbaton
