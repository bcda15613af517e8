/* Headers, waits and failure: ffi/device/transport/link.cuh and failure.cuh. */

byte faults_left = FAULTS;

#define HEALTHY (faults_left == FAULTS)
#define SENDS   (!failed || BUG == SEND_AFTER_FAILURE)

inline report_failure() {
  if
  :: old[FAILURE(rank)] != FAILED ->
    for (i : 0 .. W - 1) {
      if
      :: new[FAILURE(i)] != FAILED && BUG != (i == rank -> FORGET_OWN_FAILURE : PEERS_NOT_TOLD) ->
        store_scalar(FAILURE(i), FAILED)
      :: else
      fi
    }
  :: else
  fi;
  land(FAILURE(rank));
  failed = true
}

/* A failure that is still in flight may be seen, or missed. */
inline open_link() {
  if
  :: new[FAILURE(rank)] == FAILED -> land(FAILURE(rank)); failed = true
  :: old[FAILURE(rank)] != FAILED
  fi;
  d_step {
    if
    :: block == 0 && SENDS ->
      for (i : 0 .. W - 1) { store_scalar(HEADER(i, rank), TAG(shape)) }
    :: else
    fi;
    skip
  }
}

#define HEADER_OF(sender) new[HEADER(rank, (sender) % W)]
#define MATCHES(sender)   (HEADER_OF(sender) == TAG(shape))
#define CURRENT(sender)   (CALL_OF(HEADER_OF(sender)) == call || BUG == OLD_HEADER_DIFFERS)
#define DIFFERS(sender)   (CURRENT(sender) && !MATCHES(sender))
#define ALL(holds)        (holds(0) && holds(1) && holds(2) && holds(3))
#define ANY(holds)        (holds(0) || holds(1) || holds(2) || holds(3))

#define HEADERS_MATCH (agreed || BUG == NO_HEADERS || ALL(MATCHES))
#define SEES_MISMATCH (!agreed && BUG != NO_HEADERS && ANY(DIFFERS))
#define TOLD          (new[FAILURE(rank)] == FAILED)

/* Returns once `ready` holds and the headers match, or with `failed` set. A wait may time out
 * even as its data arrives. Faults are few, so the other ranks get out only if they are told. */
inline wait(ready) {
  if
  :: failed
  :: !failed ->
    pause_until(((ready) && HEADERS_MATCH) || TOLD || SEES_MISMATCH || faults_left > 0);
    if
    :: (ready) && HEADERS_MATCH -> agreed = true
    :: TOLD || SEES_MISMATCH || faults_left > 0 ->
      if
      :: TOLD -> land(FAILURE(rank))
      :: SEES_MISMATCH
      :: faults_left > 0 -> faults_left--
      fi;
      d_step { report_failure() }
    fi
  fi
}

/* Notes whether the two halves that a load returned are the word that was wanted. */
inline use(low, high, expected) {
  wrong = !failed && (wrong || low != expected || high != expected)
}
