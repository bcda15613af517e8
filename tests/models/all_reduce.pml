/* A run of calls on one workspace, with a process for each block of each rank:
 * kernels/forward.cuh. Nothing orders the processes but the protocol, so any of them may lag by
 * any amount. docs/internals/protocol.md says what this covers, and options.pml what can be set. */

#include "options.pml"

/* A call's shape is its exchange and its size. It is also the header's fingerprint. */
#define NO_SHAPE 255

byte planned[CALLS + 1] = NO_SHAPE; /* by the first rank to reach the call */
bool disputed[CALLS + 1];
byte launched[W] = NO_SHAPE;
byte epoch[W] = 1;
byte blocks_done[W];
bool poisoned[W];

/* A block runs alone from one pause to the next. It loses nothing by issuing stores that early,
 * since they may arrive as late as they like. The scheduler resumes any block that can go on. */
chan turn = [0] of { bool };

inline pause_until(condition) {
  turn ? eval(condition)
}

#include "memory.pml"
#include "link.pml"
#include "transport.pml"
#include "exchanges.pml"

inline choose_shape() {
  shape = 0;
  do
  :: (EXCHANGES) >> ((shape + 1) >> 1) != 0 -> shape++
  :: (EXCHANGES) >> (shape >> 1) & 1 -> break
  od
}

/* A rank runs the call that the first rank chose or, as a fault, another. */
inline launch() {
  if
  :: launched[rank] != NO_SHAPE -> shape = launched[rank]
  :: launched[rank] == NO_SHAPE && planned[call] == NO_SHAPE ->
    choose_shape();
    planned[call] = shape
  :: launched[rank] == NO_SHAPE && planned[call] != NO_SHAPE -> shape = planned[call]
  :: launched[rank] == NO_SHAPE && planned[call] != NO_SHAPE && faults_left > 0 ->
    choose_shape();
    faults_left = faults_left - (shape != planned[call]);
    disputed[call] = disputed[call] || shape != planned[call]
  fi;
  d_step {
    launched[rank] = shape;
    exchange = 1 << (shape >> 1);
    rows = (shape & 1 -> ROWS : 1);
    area = ROUND_UP(rows);
    rows = (IS(SCATTER | GATHER) && BUG != UNEVEN_SHARES -> area : rows);
    slots = (IS(ANY_SHARD) -> area : rows);
    grid = (slots < BLOCKS -> slots : BLOCKS);
    island_size = (IS(FP8_WIRE) -> W / ISLANDS : W)
  }
}

#define FINISHED(r) (epoch[(r) % W] > call)
#define STARTED(r)  (FINISHED(r) || (epoch[(r) % W] == call && launched[(r) % W] != NO_SHAPE))

inline end_kernel() {
  CHECK(INVARIANT, poisoned[rank] || ALL(STARTED));
  CHECK(NO_FALSE_ALARM, !poisoned[rank] || !HEALTHY);
  CHECK(FAILURE_STICKS, !poisoned[rank] || old[FAILURE(rank)] == FAILED);
  land_this_ranks_stores();
  blocks_done[rank] = 0;
  poisoned[rank] = false;
  launched[rank] = NO_SHAPE;
  /* Kernels that start after a failure only write poison, so the run skips them. */
  epoch[rank] = (old[FAILURE(rank)] == FAILED && BUG != SEND_AFTER_FAILURE -> CALLS + 1 : call + 1);
  if
  :: ALL(FINISHED) ->
    age_leftovers();
    planned[call] = NO_SHAPE;
    disputed[call] = false
  :: else
  fi
}

/* Equal situations should be equal states. */
inline forget_call() {
  d_step {
    shape = 0; exchange = 0; rows = 0; area = 0; slots = 0; grid = 0; island_size = 0; slot = 0;
    agreed = false; failed = false; wrong = false
  }
}

active [W * BLOCKS] proctype kernel() {
  byte rank = _pid / BLOCKS, block = _pid % BLOCKS;
  byte call = 1, shape, rows, area, slots, grid, island_size, peer;
  short exchange, slot, summed;
  bool agreed, failed, wrong;

  atomic {
    do
    :: pause_until(epoch[rank] >= call);
      if
      :: epoch[rank] > CALLS -> break
      :: else
      fi;
      launch();
      if
      :: block < grid ->
        open_link();
        slot = block - LEAD;
        do
        :: slot < slots + TRAIL -> visit(); slot = slot + grid; peer = 0; summed = 0
        :: else -> break
        od
      :: else
      fi;
      poisoned[rank] = poisoned[rank] || failed;
      forget_call();
      blocks_done[rank]++;
      if
      :: blocks_done[rank] == BLOCKS -> pause_until(true); d_step { end_kernel(); skip }
      :: else
      fi;
      call++
    od
  }
}

active proctype scheduler() {
end:
  do
  :: turn ! true
  od
}
