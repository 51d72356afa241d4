// The threads that run a backend's kernels.
#pragma once

#include <atomic>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "core_board.h"
#include "platform.h"

namespace kvbaton {

// Lets one thread wait for a condition on atomics: it spins for a moment, and then sleeps until notified.
class SpinWait {
 public:
  template <class Condition>
  void wait(Condition met);
  void notify();

 private:
  std::atomic<bool> asleep_{false};
  std::mutex mutex_;
  std::condition_variable notified_;
};

// A work-stealing pool. Each thread starts on its own run of an op's tasks, so that it reads memory in order, and then
// steals from the others' runs. An op ends when its tasks are done: a thread that the system is not running holds up
// nothing it has not claimed.
class Pool {
 public:
  // `cores` are shared with the other workers on the board, if there is one.
  Pool(const Kernels& kernels, int threads, int cores, std::optional<int> board);
  ~Pool();

  // One caller's use of the pool, during which this worker counts as busy.
  class Turn {
   public:
    explicit Turn(Pool& pool);
    ~Turn();

    // Calls task(index) for each index below `count`. This thread takes part.
    template <class Task>
    void run(Size count, const Task& task) {
      pool_.run(count, &task, [](const void* f, Size i) { (*static_cast<const Task*>(f))(i); });
    }

   private:
    Pool& pool_;
    std::lock_guard<std::mutex> lock_;
    FloatMode mode_;
  };

  const Kernels& kernels;
  int threads() const { return int(states_.size()); }
  // How many threads the last op could use.
  int share() const { return share_; }
  // Rises all through a pass. Any thread may ask, to tell a long pass from a hung one.
  uint64_t progress() const { return progress_; }

 private:
  using Call = void (*)(const void* task, Size index);

  struct ThreadState {
    alignas(64) std::atomic<uint64_t> run{0};  // the end in the high half, the next index in the low
    alignas(64) std::atomic<bool> called{false};
    SpinWait wakeup;
  };

  void run(Size count, const void* task, Call call);
  void work(int thread);
  void help(int thread);
  void update_share();
  void stop();

  std::vector<ThreadState> states_;
  std::vector<std::thread> helpers_;
  std::mutex turn_;
  const int cores_;
  std::optional<CoreBoard> board_;
  Clock::time_point next_poll_;

  // The current op. A thread reads `task_` and `call_` only while it holds a claim, which keeps the op from ending.
  alignas(64) const void* task_ = nullptr;
  Call call_ = nullptr;
  std::atomic<int> runs_{0}, share_;
  std::atomic<bool> stopping_{false}, failed_{false};
  std::exception_ptr failure_;
  alignas(64) std::atomic<uint64_t> progress_{0};
  alignas(64) std::atomic<Size> unfinished_{0};
};

}  // namespace kvbaton
