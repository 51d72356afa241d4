// How the workers of one host lend each other idle cores.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>

#include "platform.h"

namespace kvbaton {

using Clock = std::chrono::steady_clock;

// A shared page of slots, each holding a deadline until which one worker counts as busy. A slot is free again after its
// deadline, so a worker that is killed or frozen drops out by itself.
class CoreBoard {
 public:
  explicit CoreBoard(int descriptor) : page_(descriptor, kSlots * sizeof(Slot)) {}

  // Marks this worker busy for `length` from now.
  void hold(Clock::time_point now, Clock::duration length) {
    const int64_t until = ticks(now + length);
    Slot* slots = page_.as<Slot>();
    if (!mine_ || !mine_->compare_exchange_strong(until_, until)) {
      Slot* taken = std::find_if(slots, slots + kSlots, [&](Slot& slot) {
        int64_t seen = slot.load();
        return seen <= ticks(now) && slot.compare_exchange_strong(seen, until);
      });
      mine_ = taken == slots + kSlots ? nullptr : taken;
    }
    until_ = until;
  }

  int busy_workers(Clock::time_point now) const {
    const Slot* slots = page_.as<Slot>();
    return int(std::count_if(slots, slots + kSlots, [&](const Slot& slot) { return slot.load() > ticks(now); }));
  }

 private:
  using Slot = std::atomic<int64_t>;
  static_assert(Slot::is_always_lock_free);
  static constexpr int kSlots = 512;

  static int64_t ticks(Clock::time_point time) { return std::chrono::nanoseconds(time.time_since_epoch()).count(); }

  Mapping page_;
  Slot* mine_ = nullptr;
  int64_t until_ = 0;
};

}  // namespace kvbaton
