// Claims jobs for the block, and tells other blocks when they are done.
//
// All blocks claim from one sequence, in which a job follows all that it depends on. So the earliest unfinished job
// can always run. Jobs of down trail those of gate and up closely enough to find their inputs in L2, and far
// enough that they seldom wait.
#pragma once
#include "moe/shared.cuh"

// The `index`-th job of a stage.
struct Turn {
  Stage stage;
  u32 index;
};

DEVICE Turn turn_of(const Problem& problem, u32 claim) {
  const u32 batches = shared().first_batch[problem.experts];
  const u32 gate_ups = problem.gemms[GATE_UP].spans, downs = problem.gemms[DOWN].spans;
  const u32 lag = min(problem.lag, batches);
  if (claim < lag * gate_ups) {
    return {GATE_UP, claim};
  }
  const u32 round = (claim - lag * gate_ups) / (gate_ups + downs);
  const u32 place = (claim - lag * gate_ups) % (gate_ups + downs);
  if (lag + round >= batches) {
    return {claim < batches * (gate_ups + downs) ? DOWN : FINISHED, claim - batches * gate_ups};
  }
  if (place < gate_ups) {
    return {GATE_UP, (lag + round) * gate_ups + place};
  }
  return {DOWN, round * downs + place - gate_ups};
}

DEVICE u32 expert_of_batch(const Problem& problem, u32 batch) {
  u32 earlier = 0;
  for (u32 expert = lane(); expert < problem.experts; expert += LANES) {
    earlier += shared().first_batch[expert + 1] <= batch;
  }
  return ptx::warp_add(earlier);
}

// Fills in `job`, and waits until its inputs are ready. A run of an expert's batches takes each span together,
// so that its weights cross from memory once.
DEVICE void plan(const Problem& problem, Turn turn, Job& job) {
  const u32 spans = problem.gemms[turn.stage].spans;
  const u32 expert = expert_of_batch(problem, turn.index / spans);
  const u32 first_batch = shared().first_batch[expert], batches = shared().first_batch[expert + 1] - first_batch;
  const u32 run_start = (turn.index / spans - first_batch) / RUN_BATCHES * RUN_BATCHES;
  const u32 run_length = min(RUN_BATCHES, batches - run_start);
  const u32 place = turn.index - (first_batch + run_start) * spans;
  const u32 batch = run_start + place % run_length;

  // The group's grains are divided evenly.
  const u32 first_row = shared().first_row[expert], size = shared().first_row[expert + 1] - first_row;
  const u32 grains = ceil_div(size, BATCH_GRAIN), each = grains / batches, spare = grains % batches;
  const u32 start = (batch * each + min(batch, spare)) * BATCH_GRAIN;
  const u32 rows = min((each + (batch < spare)) * BATCH_GRAIN, size - start);

  u32* gate_ups_done = problem.counters->gate_ups_done + first_batch + batch;
  job.expert = expert;
  job.span = place / run_length;
  job.rows = rows;
  job.matrix = problem.gemms[turn.stage].matrix;
  job.only_batch = batches == 1;
  job.done = turn.stage == GATE_UP ? gate_ups_done : &problem.counters->downs_done;

  constexpr int LANE_ROWS = (BATCH_ROWS + LANES - 1) / LANES;
  u32 choices[LANE_ROWS];
#pragma unroll
  for (int i = 0; i < LANE_ROWS; ++i) {
    choices[i] = ptx::peek(problem.group(expert) + start + min(i * LANES + lane(), rows - 1));
  }
  if (turn.stage == DOWN) {
    wait_for_count(gate_ups_done, problem.gemms[GATE_UP].spans);
  }
#pragma unroll
  for (int i = 0; i < LANE_ROWS; ++i) {
    if (const u32 row = i * LANES + lane(); row < BATCH_ROWS) {
      job.sources[row] = turn.stage == GATE_UP ? choices[i] / problem.top_k : first_row + start + row;
      job.results[row] = turn.stage == GATE_UP ? first_row + start + row : choices[i];
    }
  }
}

// One warp runs this. It claims a job only when the loaders ask, so that none waits behind a busy block.
DEVICE void plan_jobs(const Problem& problem) {
  for (u32 count = 0;; ++count) {
    wait(shared().job_wanted, (count + 1) % 2);
    const Turn turn = turn_of(problem, uniform(lane() == 0 ? atomicAdd(&problem.counters->jobs_claimed, 1) : 0));
    wait(shared().seat_empty, count - SEATS);
    Job& job = shared().jobs[count % SEATS];
    job.stage = turn.stage;
    if (turn.stage != FINISHED) {
      plan(problem, turn, job);
    }
    ptx::sync_warp();
    ptx::arrive_as_warp(shared().job_planned[count % SEATS]);
    if (turn.stage == FINISHED) {
      return;
    }
  }
}

// One thread runs this. A signal waits for the consumers' stores to land, which they have no time to do.
DEVICE void announce_jobs() {
  for (u32 count = 0;; ++count) {
    wait(shared().job_planned, count);
    const Job& job = shared().jobs[count % SEATS];
    if (job.stage == FINISHED) {
      return;
    }
    u32* done = job.done;
    wait(shared().job_done, count);
    ptx::arrive(shared().seat_empty[count % SEATS]);
    ptx::signal(done);
  }
}
