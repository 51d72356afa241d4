// Each thread's working memory for the task at hand, which grows to the most that any task has needed.
#pragma once

#include <vector>

#include "../scalar.h"

namespace kvbaton {

struct alignas(64) CacheLine {
  char bytes[64];
};

inline CacheLine* scratch_lines(Size count) {
  thread_local std::vector<CacheLine> lines;
  if (Size(lines.size()) < count) lines.resize(count);
  return lines.data();
}

// Valid until this thread next asks for scratch memory.
template <class T>
T* scratch(Size count) {
  return reinterpret_cast<T*>(scratch_lines(ceil_div(count * sizeof(T), sizeof(CacheLine))));
}

}  // namespace kvbaton
