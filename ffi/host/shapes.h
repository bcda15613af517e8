// How a call's threads cover its rows.
#pragma once

#include <optional>

#include "host/call.h"

namespace car {

// The most rows in one launch without an exchange, so that its blocks can be counted in an int.
constexpr int kLocalPieceRows = 1 << 27;

// How threads cover a row. Benchmarks pass their own to sweep it.
struct Shape {
  int vectors = 2;  // for each thread: 1, 2 or 4
  int cluster = 1;
  bool narrow = false;  // a row takes only the lanes that it needs
  bool general = false;
  bool looping = false;  // even if every row could have a team
  int resident = 0;      // threads on a multiprocessor, if not the usual number
};

// The blocks that one row needs.
struct Fit {
  Rows rows = Rows::kMany;
  int vectors = 0, resident = 0;
  int threads = 0, cluster = 1;
  int lanes = 0;                        // of a narrow row
  int depth = 0, step = 0, bundle = 0;  // of a pipeline
  int64_t teams = 0;                    // that may run at once; 0 if this does not fit
};

// Whether every row of every tensor starts and ends at a whole word.
bool has_whole_words(const Call& call);
// Whether those tensors also start at one, as XLA's buffers do.
bool is_aligned(const Params& p);

// The width of the rows into which a flat array is cut.
int64_t flat_columns(const Call& call, const Limits& limits);
int64_t leaf_columns(const Call& call, const Limits& limits);

// The given shape, or else the fastest. The call has its rows, columns and operands set.
Fit fit_call(const Call& call, const Limits& limits, std::optional<Shape> shape);

}  // namespace car
