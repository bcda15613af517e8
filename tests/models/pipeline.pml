/* One block of the pipelined exchange on each rank: ffi/device/kernels/pipeline.cuh and
 * transport/rings.cuh. Blocks share nothing, so one stands for all. A signal that is slow looks
 * the same as a reader that is, so the signaller needs no process of its own. */

#ifndef W
#define W 2
#endif
#ifndef STEP
#define STEP 1 /* rounds */
#endif
#ifndef AHEAD
#define AHEAD 1
#endif
#ifndef ROWS
#define ROWS 7 /* a call has 0, 1 or this many of each share: at most 15 */
#endif
#ifndef CALLS
#define CALLS 2 /* at most 3 */
#endif
#ifndef FAULTS
#define FAULTS 0 /* timeouts */
#endif

#define RIGHT_OUTPUT 1
#ifndef CHECKS
#define CHECKS 1
#endif
#define CHECK(property, holds) assert(!((CHECKS) & property) || (holds))

#define SHORT_LAG            1
#define SHORT_RING           2
#define NO_HEADERS           3
#define NO_RELEASE           4
#define SIGNAL_AFTER_FAILURE 5
#define FLAG_MUST_EQUAL      6
#define NO_LAST_SIGNAL       7
#ifndef BUG
#define BUG 0
#endif

/* As in ffi/shared/pipeline.h. A call's form says which halves run, and whether owners publish. */
#define SCATTERS    (form != 1)
#define GATHERS     (form != 0)
#if BUG == SHORT_LAG
#define LAG (2 * STEP + AHEAD - 1)
#else
#define LAG (2 * STEP + AHEAD)
#endif
#if BUG == SHORT_RING
#define RING (LAG + 2 * STEP - 1)
#else
#define RING (LAG + 2 * STEP)
#endif
#define OWN_LAG     (SCATTERS * LAG)
#define PUBLISH_LAG (OWN_LAG + (form == 3) * AHEAD)
#define WRITING_LAG (GATHERS * PUBLISH_LAG)
#define LAST        ((rows + WRITING_LAG + STEP - 1) / STEP)

/* A place holds its call and row, and is IN_FLIGHT until its writer's next release. */
#define IN_FLIGHT 128
#define TAG(row)  (call << 4 | (row))
#define PLACE(reader, writer, half, row) \
  place[(((reader) * W + (writer)) * 2 + (half)) * RING + (row) % RING]
#define MARK(count) (call << 5 | (count))

byte place[W * W * 2 * RING];
byte flag[W]; /* A rank tells all of its peers the same. */
byte started[W];
byte forms[CALLS + 1], lengths[CALLS + 1];
bool chosen[CALLS + 1];
bool told; /* of a failure */
byte faults_left = FAULTS;
hidden short i, peer;

#define EXISTS(row) ((row) >= 0 && (row) < rows)
#define ALL(holds)  (holds(0) && holds(1 % W) && holds(2 % W))
#define STARTED(r)  (started[r] >= call || BUG == NO_HEADERS)
#if BUG == FLAG_MUST_EQUAL
#define SIGNALLED(r) (r == rank || flag[r] == MARK(step - 1))
#else
#define SIGNALLED(r) (r == rank || flag[r] >= MARK(step - 1))
#endif

inline wait(ready) {
  if
  :: failed
  :: !failed && (ready)
  :: !failed && told -> failed = true
  :: !failed && faults_left > 0 -> faults_left--; told = true; failed = true
  fi
}

inline write(half, row) {
  for (peer : 0 .. W - 1) {
    if
    :: peer != rank && EXISTS(row) && !failed -> PLACE(peer, rank, half, row) = TAG(row) | IN_FLIGHT
    :: else
    fi
  };
  skip
}

/* A copy may read its source at any time from its start, AHEAD rounds early, until its use. */
inline read(half, lag) {
  for (i : round - lag .. round - lag + AHEAD) {
    for (peer : 0 .. W - 1) {
      CHECK(RIGHT_OUTPUT, peer == rank || !EXISTS(i) || failed || PLACE(rank, peer, half, i) == TAG(i))
    }
  };
  skip
}

inline release() {
  for (i : 0 .. W * W * 2 * RING - 1) {
    if
    :: i / (2 * RING) % W == rank -> place[i] = place[i] & (IN_FLIGHT - 1)
    :: else
    fi
  };
  skip
}

active [W] proctype block() {
  byte rank = _pid, call, form, rows, step;
  short round;
  bool failed;

  for (call : 1 .. CALLS) {
    atomic {
      if
      :: !chosen[call] ->
        select(form : 0 .. 3);
        if
        :: rows = 0
        :: rows = 1
        :: rows = ROWS
        fi;
        forms[call] = form; lengths[call] = rows; chosen[call] = true
      :: else -> form = forms[call]; rows = lengths[call]
      fi;
      started[rank] = (failed -> started[rank] : call)
    };
    atomic { wait(ALL(STARTED)) };
    round = 0;
    do
    :: round >= rows + WRITING_LAG + LAG -> break
    :: else ->
      atomic {
        step = round / STEP;
        if
        :: round % STEP == 0 && step > 1 && step - 1 <= LAST -> wait(ALL(SIGNALLED))
        :: else
        fi;
        d_step {
          if
          :: round % STEP == 0 && step > 0 && step <= LAST - (BUG == NO_LAST_SIGNAL) &&
             (!failed || BUG == SIGNAL_AFTER_FAILURE) ->
            if
            :: BUG != NO_RELEASE -> release()
            :: else
            fi;
            flag[rank] = MARK(step)
          :: else
          fi
        }
      };
      d_step {
        if
        :: SCATTERS -> write(0, round); read(0, OWN_LAG)
        :: else
        fi;
        if
        :: GATHERS -> write(1, round - PUBLISH_LAG); read(1, (PUBLISH_LAG + LAG))
        :: else
        fi;
        round++
      }
    od
  }
}
