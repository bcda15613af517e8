/* Lamport words and staged rows: ffi/device/transport/lamport.cuh and staging.cuh. */

/* What a block makes from wrong data is junk. */
inline send(to, word, value) {
  if
  :: SENDS ->
    at = LAMPORT(to, word);
    CHECK(NO_OVERWRITE, !HEALTHY || (old[at] == EMPTY && writer[at] == 0));
    if
    :: wrong -> store_word(at, JUNK)
    :: else -> store_word(at, value)
    fi
  :: else
  fi
}

/* A multicast store is W stores, which arrive separately. */
inline broadcast(shared_word, shared_value, to_self) {
  d_step {
    for (i : 0 .. W - 1) {
      if
      :: i != rank || to_self -> send(i, shared_word, shared_value)
      :: else
      fi
    };
    skip
  }
}

#define OLD(word)          old[LAMPORT(rank, word)]
#define NEW(word)          new[LAMPORT(rank, word)]
#define CHANGING(word)     (OLD(word) != NEW(word))
#define ARRIVED(low, high) (low != EMPTY && (high != EMPTY || BUG == CHECK_HALF_A_WORD))

/* Polls one of this rank's words, uses it and clears it, as a failed warp does too. The kernels
 * may clear later, which looks the same as a clearing store that is slow to arrive. */
inline take(own, wanted) {
#if BUG == CLEAR_BEFORE_READING
  pause_until(true);
  d_step { store_word(LAMPORT(rank, own), EMPTY); land(at) };
#endif
  wait(OLD(own) != EMPTY || NEW(own) != EMPTY);
  if
  :: failed
  :: !failed && CHANGING(own) && ARRIVED(OLD(own), OLD(own)) -> use(OLD(own), OLD(own), wanted)
  :: !failed && CHANGING(own) && ARRIVED(OLD(own), NEW(own)) -> use(OLD(own), NEW(own), wanted)
  :: !failed && CHANGING(own) && ARRIVED(NEW(own), OLD(own)) -> use(NEW(own), OLD(own), wanted)
  :: !failed && ARRIVED(NEW(own), NEW(own)) ->
    use(NEW(own), NEW(own), wanted);
    land(LAMPORT(rank, own))
  fi;
#if BUG != NEVER_CLEAR
  d_step { store_word(LAMPORT(rank, own), EMPTY); skip }
#endif
}

#define EVERYONE W

/* The flag's release lands the row first. */
inline stage(staged, staged_value, reader) {
  d_step {
    if
    :: SENDS ->
      CHECK(NO_OVERWRITE, !HEALTHY || new[STAGING(rank, staged)] <= STALE);
      store_word(STAGING(rank, staged), staged_value);
#if BUG != FLAG_BEFORE_DATA
      land(at);
#endif
      for (i : 0 .. W - 1) {
        if
        :: reader == EVERYONE || reader == i -> store_scalar(FLAG(i, rank), TAG(staged))
        :: else
        fi
      }
    :: else
    fi;
    skip
  }
}

/* Epochs do not wrap here, so "at least" is the kernels' window of two calls. */
#if BUG == FLAG_MUST_EQUAL
#define SIGNALLED(sender) (new[FLAG(rank, (sender) % W)] == TAG(summed))
#else
#define SIGNALLED(sender) (new[FLAG(rank, (sender) % W)] >= TAG(summed))
#endif

/* Waits for every rank's flag for the slot `summed`, and reads their rows. Flags only grow, so a
 * wait that ends late stands for reads that come late. */
inline sum_staged(peers_row) {
  wait(ALL(SIGNALLED));
  d_step {
    for (peer : 0 .. W - 1) {
      at = STAGING(peer, summed);
      use(old[at], new[at], peers_row)
    };
    peer = 0
  }
}
