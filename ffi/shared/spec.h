// All that is constant in a kernel. The host writes one into each kernel's source, as `kSpec`.
//
// It has nothing that changes with every batch size or every run: that is in params.h.
#pragma once

#include "shared/basics.h"

namespace car {

enum class Dtype : uint8_t { kBfloat16, kFloat16, kFloat32 };
enum class SourceKind : uint8_t { kPlain, kExpertSum, kExpertGather };
// Which halves of a sharded exchange run: the one that sums rows on their owners, the one that
// sends every rank the results, or both.
enum class Halves : uint8_t { kBoth, kScatter, kGather };
enum class Quant : uint8_t { kNone, kFp8, kDynamicFp8, kMxFp8, kNvFp4, kMxFp4, kDynamicInt8 };
// Layouts in which four bytes of scales from each row of a tile lie side by side. A tile has 8
// rows, or all. Packed scales are the exponents of float32 ones.
enum class Tiles : uint8_t { kNone, kEightRows, kColumnMajor, kPacked };
// Who holds the values that share a scale.
enum class ScaleScope : uint8_t { kLanes, kRow, kAny };

// How a kernel holds a row, and how many it takes.
enum class Rows : uint8_t {
  kOne,      // in registers, with a team for each row, so that it is straight-line code
  kMany,     // in registers
  kGeneral,  // in shared memory or scratch, at any width and alignment
  kNarrow,   // in the registers of some lanes of one warp, so that a block takes many at once
  kLeaves,   // in registers, from one of several arrays of any size and alignment
};

// An operand or result is absent, has the dtype of x, or is float32 where x has 16 bits.
enum class Stored : uint8_t { kAbsent, kAsX, kWider };

// clang-format off
#define CAR_SPEC_FIELDS(FIELD)                                                                     \
  FIELD(Dtype, dtype)                                                                              \
  FIELD(int, columns)                                                                              \
  FIELD(bool, flat)                 /* the last row may be short */                                \
  /* The launch. */                                                                                \
  FIELD(Rows, rows)                                                                                \
  FIELD(int, vectors)               /* for each thread */                                          \
  FIELD(int, threads)                                                                              \
  FIELD(int, cluster)                                                                              \
  FIELD(int, lanes)                 /* of a narrow row */                                          \
  FIELD(int, resident)              /* threads on a multiprocessor, which caps the registers */    \
  FIELD(int, bundle)                /* blocks that are launched as one, if several */              \
  FIELD(bool, prefetches)                                                                          \
  /* The exchange. */                                                                              \
  FIELD(int, world)                                                                                \
  FIELD(bool, stacked)              /* one launch runs every rank */                               \
  FIELD(bool, one_shot)                                                                            \
  FIELD(bool, multicast)                                                                           \
  FIELD(bool, islands)                                                                             \
  FIELD(bool, lean)                 /* see PushToOwner */                                          \
  FIELD(bool, sharded)              /* each row's epilogue runs on its owner */                    \
  FIELD(bool, in_runs)              /* a share is several runs of rows */                          \
  FIELD(int, depth)                 /* of a pipeline: see pipeline.h */                            \
  FIELD(int, step)                                                                                 \
  FIELD(Halves, halves)                                                                            \
  FIELD(uint32_t, row_bytes)        /* between rows in a buffer */                                 \
  /* The source. */                                                                                \
  FIELD(SourceKind, source)                                                                        \
  FIELD(int, experts)               /* terms of a row */                                           \
  FIELD(Stored, expert_weights)                                                                    \
  FIELD(bool, expert_count)                                                                        \
  FIELD(bool, expert_bias)                                                                         \
  FIELD(bool, shared_expert)                                                                       \
  /* The norm. */                                                                                  \
  FIELD(bool, norm)                                                                                \
  FIELD(Stored, bias)                                                                              \
  FIELD(bool, pre_norm)                                                                            \
  FIELD(Stored, pre_weight)                                                                        \
  FIELD(Stored, residual)                                                                          \
  FIELD(Stored, out_residual)                                                                      \
  FIELD(Stored, weight)                                                                            \
  FIELD(Stored, norm_bias)                                                                         \
  FIELD(bool, eps_operand)                                                                         \
  FIELD(bool, subtract_mean)                                                                       \
  FIELD(bool, norm_before_rounding)                                                                \
  FIELD(bool, round_before_weight)                                                                 \
  FIELD(bool, wide_norm)            /* it is stored and quantised in float32 */                    \
  FIELD(bool, out_norm)                                                                            \
  /* The quantiser. */                                                                             \
  FIELD(Quant, quant)                                                                              \
  FIELD(uint32_t, quant_block)                                                                     \
  FIELD(bool, swizzled)                                                                            \
  FIELD(Tiles, tiles)                                                                              \
  FIELD(bool, power_of_two)                                                                        \
  FIELD(bool, has_min_scale)                                                                       \
  FIELD(bool, has_max_abs)                                                                         \
  /* A row program. With one, `norm` says whether it reduces over the row. */                      \
  FIELD(bool, program)                                                                             \
  FIELD(uint32_t, inputs_by_row)    /* a bit for each that has every row */                        \
  FIELD(uint32_t, inputs_by_run)    /* or some rows, each for a run of the call's */               \
  FIELD(int, program_words)         /* of its inputs, for each of a thread's vectors */            \
  FIELD(int, program_results)                                                                      \
  FIELD(int, widest_group)          /* of columns that it reduces */                               \
  FIELD(int, record_words)          /* of a row of its gathered results */                         \
  FIELD(int, totals)                /* over the rows, of a program or a backward pass */           \
  /* The backward pass. */                                                                         \
  FIELD(bool, backward)                                                                            \
  FIELD(bool, weight_total)         /* which is the first; the other is the bias's */              \
  /* A matmul, whose warps take boxes of a weight. */                                             \
  FIELD(int, box_rows)                                                                             \
  FIELD(int, box_depth)                                                                            \
  FIELD(int, box_columns)                                                                          \
  FIELD(bool, transposed)           /* a weight is [columns, depth] */                             \
  FIELD(bool, follows_exchange)     /* so that its weights are ready before its input is */
// clang-format on

struct Spec {
#define CAR_DECLARE(Type, name) Type name = {};
  CAR_SPEC_FIELDS(CAR_DECLARE)
#undef CAR_DECLARE

  constexpr int element_bytes() const { return dtype == Dtype::kFloat32 ? 4 : 2; }
  constexpr int values_per_word() const { return kWordBytes / element_bytes(); }
  constexpr bool pipelined() const { return depth > 0; }
  // A pipeline has a warp beyond its team.
  constexpr int block_threads() const { return threads + pipelined() * kWarp; }
  constexpr int bundled() const { return bundle ? bundle : 1; }
  // A thread's words of shared memory, for each of its vectors. They follow a pipeline's reads.
  constexpr int total_words() const { return totals * values_per_word() / 4; }

  // What a thread holds of the epilogue's operands, for each of its vectors.
  constexpr int operand_words() const {
    return int(bias) + int(pre_weight) + int(residual) + int(weight) + int(norm_bias) +
           program_words;
  }

  // Whether it holds little beside its row, the residual and a weight.
  constexpr bool is_light() const {
    return source == SourceKind::kPlain && operand_words() <= 3 && !pre_norm;
  }

  // Whether a two-shot owner keeps its sums for itself in shared memory. Totals are there
  // otherwise.
  constexpr bool holds_sums() const { return lean && !backward && !totals; }

  constexpr bool dynamic() const {
    return quant == Quant::kDynamicFp8 || quant == Quant::kDynamicInt8;
  }
  constexpr bool fp4() const { return quant == Quant::kNvFp4 || quant == Quant::kMxFp4; }
  constexpr bool has_scales() const { return quant != Quant::kNone && quant != Quant::kFp8; }
  constexpr bool float_scales() const { return dynamic() && tiles != Tiles::kPacked; }
  constexpr uint32_t scale_blocks() const {
    return has_scales() ? ceil_div(columns, quant_block) : 0;
  }

  constexpr ScaleScope scale_scope() const {
    const uint32_t word = values_per_word();
    const bool in_lanes =
        is_power_of_two(quant_block) && quant_block >= word && quant_block <= word * kWarp;
    if (!dynamic() || in_lanes) return ScaleScope::kLanes;
    return scale_blocks() == 1 ? ScaleScope::kRow : ScaleScope::kAny;
  }
};

// With a sharded residual, a finished row of each result travels as one record. These are bytes.
struct RecordSections {
  int norm, quant, scales, program;

  constexpr explicit RecordSections(const Spec& s)
      : norm(s.out_norm ? s.columns * (s.wide_norm ? 4 : s.element_bytes()) : 0),
        quant(s.quant != Quant::kNone ? s.columns >> s.fp4() : 0),
        scales(s.scale_blocks() * (s.float_scales() ? 4 : 1)),
        program(s.record_words * kWordBytes) {}

  constexpr int first_quant_word() const { return ceil_div(norm, kWordBytes); }
  constexpr int first_scale_word() const {
    return first_quant_word() + ceil_div(quant, kWordBytes);
  }
  constexpr int words() const {
    return first_scale_word() + ceil_div(scales + program, kWordBytes);
  }
  // Between records in a buffer: whole cache lines.
  constexpr int64_t bytes() const { return round_up(int64_t(words()) * kWordBytes, 128); }
};

}  // namespace car
