// Vector clocks: what a thread can be sure has already happened in its block.
//
// Every thread and every mbarrier is an agent with a time of its own. A thread's time steps on at each
// release or fence. An mbarrier's time is its phase, and stands for the bulk copies that count towards it.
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
  explicit Clock(int threads) : threads_(threads), times_(3 * threads + MAX_MBARRIERS) {}

  bool covers(Stamp stamp, Known how) const { return times_[start(how) + stamp.agent] >= stamp.time; }

  void learn(Stamp stamp) { times_[start(Known::HAPPENED) + stamp.agent] = stamp.time; }

  void join(const Clock& other) {
    std::transform(times_.begin(), times_.end(), other.times_.begin(), times_.begin(),
                   [](int mine, int theirs) { return std::max(mine, theirs); });
  }

  void fence(Known kind) { std::copy_n(&times_[start(Known::HAPPENED)], threads_, &times_[start(kind)]); }

 private:
  // HAPPENED comes last, since it alone has the mbarriers.
  int start(Known how) const { return (2 - int(how)) * threads_; }

  int threads_;
  std::vector<int> times_;
};

// Never changed once made, so that the lanes of a warp can share one.
using Snapshot = std::shared_ptr<const Clock>;

}  // namespace emu
