/* Starts, finishes and whole calls in any order that all ranks share:
 * ffi/device/exchange/start_and_finish.cuh. A rank is one process, a message one word, and a store
 * arrives at once, since all_reduce.pml covers blocks, tearing and faults within one channel. */

#ifndef W
#define W 2
#endif
#ifndef STEPS
#define STEPS 6
#endif

#define RIGHT_OUTPUT 1
#define NO_OVERWRITE 2
#ifndef CHECKS
#define CHECKS 3
#endif
#define CHECK(property, holds) assert(!((CHECKS) & property) || (holds))

#define START_WHILE_PENDING 1
#define TRUST_ANY_TICKET    2
#define ONE_PAIR_BUFFER     3
#define ONE_CHANNEL         4
#ifndef BUG
#define BUG 0
#endif

/* What a step is. FINISH + s takes the ticket of the start at step s, which may have been taken. */
#define UNPLANNED 0
#define WHOLE     1
#define START     2
#define FINISH    3
byte plan[STEPS];

#define USUAL 0
#define PAIR  1
#define PARITY(c)      (epoch[c] & (c == USUAL || BUG != ONE_PAIR_BUFFER))
#define CHANNEL(c)     (BUG == ONE_CHANNEL -> USUAL : c)
#define WORD(r, c, by) words[(((r) * 2 + CHANNEL(c)) * 2 + PARITY(c)) * W + (by)]
/* 0 is empty. Any other word is 1 + the step whose x it is. */
byte words[W * 4 * W];

inline send(c, message) {
  for (peer : 0 .. W - 1) {
    atomic {
      CHECK(NO_OVERWRITE, WORD(peer, c, _pid) == 0);
      WORD(peer, c, _pid) = 1 + message
    }
  }
}

inline receive(c, message) {
  for (peer : 0 .. W - 1) {
    atomic {
      WORD(_pid, c, peer) != 0;
      CHECK(RIGHT_OUTPUT, WORD(_pid, c, peer) == 1 + message)
    }
  };
  for (peer : 0 .. W - 1) { WORD(_pid, c, peer) = 0 };
  epoch[c]++
}

active [W] proctype rank() {
  byte step, peer, started, starts, epoch[2], ticket[STEPS];

  for (step : 0 .. STEPS - 1) {
    atomic {
      do
      :: plan[step] != UNPLANNED -> break
      :: plan[step] == UNPLANNED -> plan[step] = WHOLE
      :: plan[step] == UNPLANNED -> plan[step] = START
      :: plan[step] == UNPLANNED && started < step -> started++
      :: plan[step] == UNPLANNED && plan[started] == START -> plan[step] = FINISH + started
      od;
      started = (plan[step] >= FINISH -> plan[step] - FINISH : 0)
    };
    if
    :: plan[step] == WHOLE -> send(USUAL, step); receive(USUAL, step)
    :: plan[step] == START && (starts == epoch[PAIR] || BUG == START_WHILE_PENDING) ->
      send(PAIR, step);
      starts = epoch[PAIR] + 1;
      ticket[step] = starts
    :: plan[step] >= FINISH ->
      if
      :: starts != epoch[PAIR] && (ticket[started] == starts || BUG == TRUST_ANY_TICKET) ->
        receive(PAIR, started)
      :: else -> send(USUAL, started); receive(USUAL, started)
      fi
    :: else
    fi;
    started = 0
  }
}
