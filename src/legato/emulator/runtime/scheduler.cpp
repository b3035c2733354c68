// Decides, from the seed alone, who runs next.
//
// Actors get turns of random length, and within a warp's turn its lanes interleave. A fair schedule
// hides races, so time is cut into eras that each starve somebody: a starved actor gets no turn until
// nothing else in the machine can run.
#include <bit>
#include <utility>

#include "runtime/runtime.h"

namespace emu {

constexpr u32 LONGEST_TURN_LOG2 = 11;  // in switches between lanes
constexpr u32 ERA_TURNS_PER_BLOCK = 2048;
constexpr u32 ERA_STALLS = 16;
constexpr u64 RUNAWAY_BEATS = 1 << 26;

enum class Victim { NOBODY, ONE_BLOCK, ONE_ROLE, SOME_BLOCKS, ONE_RANK, KINDS };

static u32 random_below(u32 bound) { return machine->schedule.random.below(bound); }

void enqueue(Actor& actor) {
  if (!actor.queued) {
    actor.queued = true;
    (actor.starved ? machine->schedule.starved : machine->schedule.ready).push_back(&actor);
  }
}

static Actor& take_any(std::vector<Actor*>& queue) {
  std::swap(queue[random_below(queue.size())], queue.back());
  Actor& actor = *queue.back();
  queue.pop_back();
  actor.queued = false;
  return actor;
}

static void begin_era(Victim victim) {
  Schedule& schedule = machine->schedule;
  u32 roles = machine->launch.threads / LANES + 2;
  int role = victim == Victim::ONE_ROLE ? Actor::POSTS + schedule.next_role++ % roles : roles;
  u32 block_index = victim == Victim::ONE_BLOCK ? schedule.next_block++ % machine->blocks.size() : ~0u;
  u32 rank = victim == Victim::ONE_RANK ? schedule.next_rank++ % machine->launch.ranks : ~0u;
  schedule.turns_left = 1 + random_below(ERA_TURNS_PER_BLOCK * machine->blocks.size());
  schedule.stalls_left = 1 + random_below(ERA_STALLS);
  schedule.ready.clear();
  schedule.starved.clear();
  for (Block& block : machine->blocks) {
    bool whole_block = block.index == block_index || block.rank == rank ||
                       (victim == Victim::SOME_BLOCKS && random_below(4) == 0);
    auto place = [&](Actor& actor) {
      actor.starved = whole_block || actor.role == role;
      if (std::exchange(actor.queued, false)) {
        enqueue(actor);
      }
    };
    std::ranges::for_each(block.warps, place);
    place(block.copier);
    place(block.poster);
  }
}

static Actor* pick_actor() {
  Schedule& schedule = machine->schedule;
  if (!schedule.starved.empty() && machine->idle_beats > RUNAWAY_BEATS / 16) {
    begin_era(Victim::NOBODY);  // somebody may be spinning on a starved actor without parking
  } else if (schedule.turns_left == 0 || schedule.stalls_left == 0) {
    begin_era(Victim(random_below(u32(machine->launch.ranks > 1 ? Victim::KINDS : Victim::ONE_RANK))));
  }
  --schedule.turns_left;
  if (!schedule.ready.empty()) {
    return &take_any(schedule.ready);
  }
  if (schedule.starved.empty()) {
    return nullptr;
  }
  --schedule.stalls_left;
  Actor& spared = take_any(schedule.starved);
  spared.starved = false;
  return &spared;
}

// The first runnable lane from `start` on.
static Thread& pick_lane(Warp& warp, int start) {
  ++machine->cycles;
  return warp.lanes[(start + std::countr_zero(std::rotr(warp.runnable, start))) % LANES];
}

static void run_warp(Warp& warp) {
  machine->schedule.switches_left = 1 + random_below(2 << random_below(LONGEST_TURN_LOG2));
  warp.queued = true;  // or waking one of its own lanes would queue it while it runs
  running = &pick_lane(warp, random_below(LANES));
  machine->schedule.fiber.switch_to(running->fiber);
  running = nullptr;
  if (!machine->report.empty()) {
    throw Stopped();
  }
  warp.queued = false;
  if (warp.runnable) {
    enqueue(warp);
  }
}

bool take_turn() {
  Actor* actor = pick_actor();
  if (!actor) {
    return false;
  }
  if (actor->role == Actor::COPIES) {
    land_some_copies(*actor->block);
  } else if (actor->role == Actor::POSTS) {
    land_some_posts(*actor->block);
  } else {
    run_warp(static_cast<Warp&>(*actor));
  }
  return true;
}

// Lanes hand over to one another directly, which halves the switches.
DEVICE Handover yield(Thread& me, int to_lane) {
  if (!me.warp->runnable || --machine->schedule.switches_left == 0) {
    return {&me.fiber, &machine->schedule.fiber};
  }
  running = &pick_lane(*me.warp, to_lane);
  return {&me.fiber, &running->fiber};
}

Handover begin_suspend(Thread& me, Waiting why) {
  me.waiting = why;
  me.warp->runnable &= ~(1u << me.lane());
  return yield(me, me.lane());  // going round in order suits the host's caches
}

void suspend(Thread& me, Waiting why) { begin_suspend(me, why).make(); }

void resume(Thread& thread) {
  thread.waiting = Waiting::NO;
  thread.warp->runnable |= 1u << thread.lane();
  enqueue(*thread.warp);
}

void maybe_yield(Thread& me) {
  if (random_below(4) == 0) {
    yield(me, random_below(LANES)).make();
  }
}

// After a signal: whoever waited for it may get far ahead before this thread's next instruction.
void maybe_end_turn(Thread& me) {
  if (random_below(2) == 0) {
    me.fiber.switch_to(machine->schedule.fiber);
  }
}

void note_progress() {
  machine->idle_beats = 0;
  machine->idle_ticks = 0;
}

// Called from each basic block of the kernel, so that even a loop that touches nothing is bounded.
void beat() {
  if (++machine->idle_beats > RUNAWAY_BEATS) [[unlikely]] {
    fail(*running, "livelock", "keeps running, but no thread starts a task, issues a copy or exits");
  }
}

}  // namespace emu

void ptx::enter_task(int step, int record) {
  emu::running->origin.step = step;
  emu::running->origin.record = record;
  emu::note_progress();
}

void ptx::sleep(u32) { emu::running->fiber.switch_to(emu::machine->schedule.fiber); }

// A cycle is a switch between lanes, anywhere in the machine.
u64 ptx::long_cycles() { return emu::machine->cycles; }

u64 ptx::nanoseconds() { return emu::machine->cycles; }
