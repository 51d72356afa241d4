#include "pool.h"

#include <utility>

namespace kvbaton {

using namespace std::chrono_literals;

// Longer than the gaps between the ops of a pass, and far shorter than a time slice.
constexpr auto kSpin = 60us;
constexpr auto kPollEvery = 200us;
// How long a worker that has gone silent in a pass still counts as busy.
constexpr auto kBusyFor = 250ms;
// Bridges the gap between two steps, in which a busy worker runs Python on its core.
constexpr auto kLinger = 1ms;

template <class Condition>
void SpinWait::wait(Condition met) {
  for (const auto deadline = Clock::now() + kSpin; !met(); relax()) {
    if (Clock::now() < deadline) continue;
    std::unique_lock lock(mutex_);
    asleep_ = true;
    notified_.wait(lock, met);
    asleep_ = false;
    return;
  }
}

void SpinWait::notify() {
  if (!asleep_) return;
  // Once the mutex has been free, the sleeper is either waiting or past its check.
  std::unique_lock{mutex_}.unlock();
  notified_.notify_one();
}

Pool::Pool(const Kernels& kernels, int threads, int cores, std::optional<int> board)
    : kernels(kernels), states_(threads), cores_(std::max(cores, threads)), share_(threads) {
  if (board) board_.emplace(*board);
  try {
    for (int thread = 1; thread < threads; ++thread) helpers_.emplace_back(&Pool::help, this, thread);
  } catch (...) {
    stop();
    throw;
  }
}

Pool::~Pool() { stop(); }

void Pool::stop() {
  stopping_ = true;
  for (ThreadState& state : states_) state.wakeup.notify();
  for (std::thread& helper : helpers_) helper.join();
}

Pool::Turn::Turn(Pool& pool) : pool_(pool), lock_(pool.turn_) { pool.next_poll_ = {}; }

Pool::Turn::~Turn() {
  if (pool_.board_) pool_.board_->hold(Clock::now(), kLinger);
}

void Pool::update_share() {
  if (!board_) return;
  const auto now = Clock::now();
  if (now < next_poll_) return;
  next_poll_ = now + kPollEvery;
  board_->hold(now, kBusyFor);
  share_ = std::clamp(cores_ / std::max(1, board_->busy_workers(now)), 1, threads());
}

void Pool::run(Size count, const void* task, Call call) {
  if (count == 0) return;
  update_share();
  const int runs = int(std::min<Size>(share_, count));
  task_ = task;
  call_ = call;
  unfinished_ = count;
  runs_ = runs;
  for (int i = 0; i < runs; ++i) states_[i].run = uint64_t(count * (i + 1) / runs) << 32 | uint64_t(count * i / runs);
  for (int i = 1; i < runs; ++i) {
    states_[i].called = true;
    states_[i].wakeup.notify();
  }
  work(0);
  states_[0].wakeup.wait([&] { return unfinished_ == 0; });
  ++progress_;
  if (failed_.exchange(false)) std::rethrow_exception(std::exchange(failure_, nullptr));
}

void Pool::work(int thread) {
  Size done = 0;
  for (int i = 0, runs = runs_; i < runs; ++i) {
    std::atomic<uint64_t>& run = states_[(thread + i) % runs].run;
    // A helper leaves in the middle of an op when another worker wants its core back.
    for (uint64_t seen = run; uint32_t(seen) < seen >> 32 && thread < share_;) {
      if (!run.compare_exchange_weak(seen, seen + 1)) continue;
      try {
        call_(task_, uint32_t(seen));
      } catch (...) {
        if (!failed_.exchange(true)) failure_ = std::current_exception();
      }
      ++done;
      if (thread == 0) {
        progress_.fetch_add(1, std::memory_order_relaxed);
        update_share();
      }
      seen = run;
    }
  }
  if (done && (unfinished_ -= done) == 0) states_[0].wakeup.notify();
}

void Pool::help(int thread) {
  FloatMode mode;
  ThreadState& state = states_[thread];
  while (true) {
    state.wakeup.wait([&] { return state.called || stopping_; });
    if (stopping_) return;
    state.called = false;
    work(thread);
  }
}

}  // namespace kvbaton
