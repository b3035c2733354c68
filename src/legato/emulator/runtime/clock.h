// Vector clocks: what a thread can be sure has already happened.
//
// Every thread and every mbarrier is an agent with a time of its own. A thread's time steps on at each
// release or fence. An mbarrier's time is its phase, and stands for the bulk copies that count towards it.
// Of another block, a clock holds only how many of its signals are known; Block::signals has what each covers.
#pragma once
#include <algorithm>
#include <memory>
#include <vector>

#include "cuda/vectors.h"

namespace emu {

constexpr int MAX_MBARRIERS = 128;

struct Stamp {
  int time;
  u16 agent;  // a thread's index, or the block's size plus an mbarrier's
  u16 block;
};

// An event may be known to have happened, and further to lie before a proxy fence of either kind.
enum class Known { HAPPENED, SHARED_FENCED, GLOBAL_FENCED };

class Clock {
 public:
  Clock(int threads, int blocks) : threads_(threads), times_(3 * threads + MAX_MBARRIERS + blocks) {}

  bool covers(Stamp stamp, Known how) const { return times_[start(how) + stamp.agent] >= stamp.time; }

  void learn(Stamp stamp) { times_[start(Known::HAPPENED) + stamp.agent] = stamp.time; }

  int signals_of(int block) const { return times_[signals_start() + block]; }

  void learn_signals(int block, int count) { times_[signals_start() + block] = count; }

  void join(const Clock& other) { join_from(0, other); }

  // All that means the same in every block.
  void join_signals(const Clock& other) { join_from(signals_start(), other); }

  void fence(Known kind) { std::copy_n(&times_[start(Known::HAPPENED)], threads_, &times_[start(kind)]); }

 private:
  // HAPPENED comes last, since it alone has the mbarriers.
  int start(Known how) const { return (2 - int(how)) * threads_; }

  int signals_start() const { return 3 * threads_ + MAX_MBARRIERS; }

  void join_from(int first, const Clock& other) {
    std::transform(times_.begin() + first, times_.end(), other.times_.begin() + first, times_.begin() + first,
                   [](int mine, int theirs) { return std::max(mine, theirs); });
  }

  int threads_;
  std::vector<int> times_;
};

// Never changed once made, so that the lanes of a warp can share one.
using Snapshot = std::shared_ptr<const Clock>;

}  // namespace emu
