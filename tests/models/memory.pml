/* The ranks' workspaces under relaxed stores.
 *
 * A store is in flight from its issue until a reader has seen all of it, a release covers it, or
 * its kernel ends. Until then a load may return the old or the new contents of each half of the
 * word. That gives every order of arrival, and tearing, without a state for each.
 */

#define ROUND_UP(a)   (((a) + W - 1) / W * W)
#if W * ROWS > (ISLANDS + 1) * ROUND_UP(ROWS)
#define LAMPORT_WORDS (W * ROWS)
#else
#define LAMPORT_WORDS ((ISLANDS + 1) * ROUND_UP(ROWS))
#endif

#define STAGING_AT (2 * LAMPORT_WORDS)
#define HEADERS_AT (STAGING_AT + 2 * ROWS)
#define FLAGS_AT   (HEADERS_AT + 2 * W)
#define FAILURE_AT (FLAGS_AT + BLOCKS * W)
#define WORKSPACE  (FAILURE_AT + 1)

#define PARITY(bug)       (call & (BUG != bug))
#define LAMPORT(r, word)  ((r) * WORKSPACE + PARITY(ONE_LAMPORT_BUFFER) * LAMPORT_WORDS + (word))
#define STAGING(r, s)     ((r) * WORKSPACE + STAGING_AT + PARITY(ONE_STAGING_BUFFER) * ROWS + (s))
#define HEADER(r, sender) ((r) * WORKSPACE + HEADERS_AT + PARITY(ONE_HEADER_BUFFER) * W + (sender))
#define FLAG(r, sender)   ((r) * WORKSPACE + FLAGS_AT + block * W + (sender))
#define FAILURE(r)        ((r) * WORKSPACE + FAILURE_AT)

/* In place of data, a word says what it is: its call in three bits, and five of detail. */
#define TAG(detail)   (call << 5 | (detail))
#define CALL_OF(word) ((word) >> 5)
#define EMPTY         0
#define STALE         1 /* left by a call that every rank has finished */
#define JUNK          2 /* made from wrong data */
#define FAILED        3

byte old[W * WORKSPACE];
byte new[W * WORKSPACE];    /* equals old when no store is in flight */
byte writer[W * WORKSPACE]; /* 1 + the process whose store is in flight, or 0 */

/* Scratch, which never carries a value out of a d_step. spin refuses a d_step that ends in a loop
 * or directly follows one, so some have a `skip` or an assignment there. */
hidden short at, i;

inline land(landed) {
  old[landed] = new[landed];
  writer[landed] = 0
}

/* For headers, flags and the failure word, which do not tear and have one writer or one value. */
inline store_scalar(scalar, scalar_value) {
  at = scalar;
  land(at);
  new[at] = scalar_value;
  writer[at] = 1 + _pid
}

/* Two stores in flight to one word can leave any mixture of both. */
inline store_word(address, word_value) {
  at = address;
  if
  :: writer[at] != 0 -> old[at] = JUNK; new[at] = JUNK
  :: else -> new[at] = word_value; writer[at] = 1 + _pid
  fi
}

/* The kernel boundary. */
inline land_this_ranks_stores() {
  for (at : 0 .. W * WORKSPACE - 1) {
    if
    :: writer[at] != 0 && (writer[at] - 1) / BLOCKS == rank -> land(at)
    :: else
    fi
  }
}

/* Once all ranks are past a call, its leftovers are all equally wrong. Naming them alike lets
 * runs with different histories meet again. */
inline age_leftovers() {
  for (at : 0 .. W * WORKSPACE - 1) {
    old[at] = (CALL_OF(old[at]) == call -> STALE : old[at]);
    new[at] = (CALL_OF(new[at]) == call -> STALE : new[at])
  }
}
