// Working memory, which grows to the most that has been needed.
#pragma once

#include <vector>

#include "../scalar.h"

namespace kvbaton {

struct alignas(64) CacheLine {
  char bytes[64];
};

class Scratch {
 public:
  // Valid until the next call.
  template <class T>
  T* get(Size count) {
    const size_t needed = ceil_div(count * sizeof(T), sizeof(CacheLine));
    if (lines_.size() < needed) lines_.resize(needed);
    return reinterpret_cast<T*>(lines_.data());
  }

 private:
  std::vector<CacheLine> lines_;
};

inline thread_local Scratch task_scratch;

// For this thread's task at hand.
template <class T>
T* scratch(Size count) {
  return task_scratch.get<T>(count);
}

}  // namespace kvbaton
