/* Starts, finishes and whole calls in any order that all ranks share: ffi/host/side_stream.h. A
 * rank is two streams, a message one word, and a store arrives at once, since the other models
 * cover blocks, tearing and faults within one channel.
 *
 * A whole call may fill the GPU, so that the side stream's next kernel must wait for its end. XLA
 * may give a start's buffers to something else before its finish, which the start then knows. */

#ifndef W
#define W 2
#endif
#ifndef STEPS
#define STEPS 4
#endif

#define RIGHT_OUTPUT 1
#define NO_OVERWRITE 2
#ifndef CHECKS
#define CHECKS 3
#endif
#define CHECK(property, holds) assert(!((CHECKS) & property) || (holds))

#define ONE_CHANNEL      1
#define NO_WAIT          2
#define TRUST_ANY_FINISH 3
#define SIDE_FILLS_GPU   4
#ifndef BUG
#define BUG 0
#endif

/* What a step is. FINISH + s is that of the start at step s. */
#define UNPLANNED 0
#define WHOLE     1
#define START     2
#define UNHELD    3  /* a start whose finish has other buffers */
#define FINISH    4
byte plan[STEPS];

#define MAIN 0
#define SIDE 1
#define WORD(r, c, by) words[(((r) * 2 + (BUG == ONE_CHANNEL -> MAIN : c)) * 2 + parity) * W + (by)]
/* 0 is empty. Any other word is 1 + the step whose x it is. */
byte words[W * 4 * W];

/* These have a bit for each step. */
byte queued[W], held[W];
bool filled[W];

inline exchange(c, message) {
  for (peer : 0 .. W - 1) {
    atomic {
      CHECK(NO_OVERWRITE, WORD(peer, c, me) == 0);
      CHECK(RIGHT_OUTPUT, c == MAIN || held[me] >> message & 1);
      WORD(peer, c, me) = 1 + message
    }
  };
  for (peer : 0 .. W - 1) {
    atomic {
      WORD(me, c, peer) != 0;
      CHECK(RIGHT_OUTPUT, WORD(me, c, peer) == 1 + message)
    }
  };
  atomic {
    for (peer : 0 .. W - 1) { WORD(me, c, peer) = 0 };
    parity = !parity
  }
}

inline release(start) {
  atomic { BUG == NO_WAIT || !(queued[me] >> start & 1); held[me] = held[me] & ~(1 << start) }
}

active [W] proctype program() {
  byte me = _pid, step, peer, started;
  bit parity;

  for (step : 0 .. STEPS - 1) {
    atomic {
      do
      :: plan[step] != UNPLANNED -> break
      :: plan[step] == UNPLANNED -> plan[step] = WHOLE
      :: plan[step] == UNPLANNED -> plan[step] = START
      :: plan[step] == UNPLANNED -> plan[step] = UNHELD
      :: plan[step] == UNPLANNED && started < step -> started++
      :: plan[step] == UNPLANNED && plan[started] == START -> plan[step] = FINISH + started
      od;
      started = 0
    };
    if
    :: plan[step] == WHOLE ->
      atomic { !filled[me]; filled[me] = true };
      exchange(MAIN, step);
      filled[me] = false
    :: plan[step] == START || plan[step] == UNHELD ->
      atomic { held[me] = held[me] | 1 << step; queued[me] = queued[me] | 1 << step };
      if
      :: plan[step] == START
      :: plan[step] == UNHELD && BUG != TRUST_ANY_FINISH -> release(step)
      :: plan[step] == UNHELD && BUG == TRUST_ANY_FINISH -> held[me] = held[me] & ~(1 << step)
      fi
    :: plan[step] >= FINISH -> release((plan[step] - FINISH))
    fi
  };
  queued[me] == 0
}

active [W] proctype side() {
  byte me = _pid - W, next, peer;
  bit parity;

end:
  do
  :: atomic {
       queued[me] && !filled[me] ->
       filled[me] = BUG == SIDE_FILLS_GPU;
       do
       :: queued[me] >> next & 1 -> break
       :: else -> next++
       od
     };
     exchange(SIDE, next);
     atomic {
       queued[me] = queued[me] & ~(1 << next);
       filled[me] = filled[me] && BUG != SIDE_FILLS_GPU
     }
  od
}
