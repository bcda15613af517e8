// A few rows times some weights. The weights do not depend on the kernel before, so a block fills
// its shared memory with them while that one still waits for the link.
//
//   1. A cluster takes some columns of one weight, and its warps take turns along the depth.
//   2. Each warp streams boxes through stages of its own, and multiplies them in float32.
//   3. A block adds its warps' sums in order, and sends each column's to the block that owns it.
//   4. That one adds the blocks' sums in order, rounds once and stores.
// So a row's bits depend on the weights' shapes and the GPU's model, and not on the other rows.
#pragma once

#include "device/team.cuh"
#include "shared/matmul_params.h"

namespace car {

// A matrix of 16-bit values in shared memory. Each row's words are permuted, so that the eight rows
// of a tile lie in different banks.
template <int kRows, int kColumns>
class Box {
  static constexpr uint32_t kWords = kColumns * 2 / kWordBytes, kRowsEach = kWarp / kWords;

 public:
  CAR_DEVICE explicit Box(char* first) : first_(first) {}

  // Starts the warp's copy of as much as is left of a matrix. The rest keeps whatever it held.
  template <Evict kEvict, bool kWhole = false>
  CAR_DEVICE void fetch(const char* from, uint32_t pitch, int rows, int columns) const {
    const uint32_t row = lane() / kWords, word = lane() % kWords;
    const bool wanted = int(word) * kMatmulColumnUnit < columns;
    from += row * pitch + word * kWordBytes;
    rows -= row;
    CAR_UNROLL
    for (int i = 0; i < kRows; i += kRowsEach) {
      char* to = at(row + i % 8, word) + i / 8 * 8 * kWords * kWordBytes;
      ptx::start_copy_if<kEvict>(wanted & (kWhole || i < rows), to, from);
      from = ptx::pinned(from + kRowsEach * pitch);
    }
  }

  CAR_DEVICE char* at(uint32_t row, uint32_t word) const {
    const uint32_t key = kWords >= 8 ? row % 8 : row / 2 % 4;
    return first_ + (row * kWords + (word ^ key)) * kWordBytes;
  }

 private:
  char* const first_;
};

class MatmulBlock {
  static constexpr int kRows = kSpec.box_rows, kDepth = kSpec.box_depth;
  static constexpr int kColumns = kSpec.box_columns, kWarps = kThreads / kWarp;
  static constexpr bool kTransposed = kSpec.transposed;
  static constexpr int kStages = MatmulMemory(kSpec).stages;
  static constexpr int kStageBytes = MatmulMemory(kSpec).stage_bytes;
  static constexpr int kBoxBytes = MatmulMemory(kSpec).box_bytes;
  static constexpr int kRowTiles = kRows / kRowsAtOnce, kColumnTiles = kColumns / 16;
  static constexpr uint32_t kQuads = kColumns / 4;
  // Of a warp's sums, in floats. The padding puts the rows of one store in different banks.
  static constexpr int kPitch = kColumns + 4;

  using Weights = Box<kTransposed ? kColumns : kDepth, kTransposed ? kDepth : kColumns>;
  using Input = Box<kRows, kDepth>;
  using Sums = Array<Array<Array<float, 4>, kRowTiles>, kColumnTiles>;

  struct alignas(kWordBytes) Quad {
    Array<float, 4> values;
  };

 public:
  CAR_DEVICE explicit MatmulBlock(const MatmulParams& p)
      : p_(p), weight_(p.weights[0]), stages_(ptx::for_copies(stage(warp(), 0))) {
    const uint32_t cluster = ptx::block() / kCluster;
    uint32_t first = 0;
    for (int i = 1; CAR_UNLIKELY(cluster >= weight_.end); ++i) {
      first = weight_.end;
      weight_ = p.weights[i];
    }
    column_ = (cluster - first) * kColumns;
  }

  CAR_DEVICE void run() {
    if (!kSpec.follows_exchange) start_inputs<true>();
    if (kCluster > 1) {
      if (ptx::thread() == 0) ptx::open_mailbox(mailbox());
      ptx::cluster_arrive();
    }
    if (kSpec.follows_exchange) fill_stages();
    if (kCluster > 1) ptx::cluster_wait();
    if (kSpec.follows_exchange) start_inputs<false>();
    add_up(multiply());
  }

 private:
  CAR_DEVICE static uint32_t warp() { return ptx::thread() / kWarp; }
  CAR_DEVICE static ptx::Mailbox* mailbox() { return &ptx::block_memory<ptx::Mailbox>(); }
  CAR_DEVICE static char* stage(uint32_t warp, uint32_t index) {
    char* first = reinterpret_cast<char*>(ptx::dynamic_block_memory());
    return first + (warp * kStages + index) * kStageBytes;
  }

  CAR_DEVICE uint32_t block() const { return ptx::block() % kCluster; }
  // Where along the depth this warp's box of a turn starts.
  CAR_DEVICE uint32_t start(uint32_t turn) const {
    return ((turn * kCluster + block()) * kWarps + warp()) * kDepth;
  }

  CAR_DEVICE void fetch_weights(uint32_t turn, char* to) const {
    const Weights box(to);
    const uint64_t k = start(turn), columns = weight_.columns;
    const int left = columns - column_;
    if constexpr (kTransposed) {
      const char* from = weight_.values + 2 * (uint64_t(column_) * p_.depth + k);
      box.fetch<Evict::kFirst>(from, 2 * p_.depth, left, kDepth);
    } else {
      const char* from = weight_.values + 2 * (k * columns + column_);
      box.fetch<Evict::kFirst, true>(from, 2 * columns, kDepth, left);
    }
  }

  CAR_DEVICE void fetch_input(uint32_t turn, char* to) const {
    Input(to + kBoxBytes)
        .fetch<Evict::kNormally>(p_.input + 2 * start(turn), 2 * p_.depth, p_.rows, kDepth);
  }

  // One box at a time: a longer queue at the memory would hold up the exchange's own accesses.
  CAR_DEVICE void fill_stages() const {
    char* to = stages_;
    CAR_NO_UNROLL
    for (uint32_t turn = 0; turn < kStages && start(turn) < p_.depth; ++turn, to += kStageBytes) {
      ptx::wait_for_copies<0>();
      fetch_weights(turn, to);
      ptx::end_copies();
    }
  }

  template <bool kWithWeights>
  CAR_DEVICE void start_inputs() const {
    ptx::wait_for_earlier_kernels();
    if (p_.next_is_ours) ptx::let_next_kernel_start();
    char* to = stages_;
    CAR_NO_UNROLL
    for (uint32_t turn = 0; turn < kStages; ++turn, to += kStageBytes) {
      if (start(turn) < p_.depth) {
        if (kWithWeights) fetch_weights(turn, to);
        fetch_input(turn, to);
      }
      ptx::end_copies();
    }
  }

  CAR_DEVICE Sums multiply() const {
    Sums sums{};
    char* at = stages_;
    CAR_NO_UNROLL
    for (uint32_t turn = 0; start(turn) < p_.depth; ++turn) {
      ptx::wait_for_copies<kStages - 1>();
      ptx::sync_warp();
      multiply_stage(at, sums);
      ptx::sync_warp();
      if (start(turn + kStages) < p_.depth) {
        fetch_weights(turn + kStages, at);
        fetch_input(turn + kStages, at);
      }
      ptx::end_copies();
      at = at == stages_ + (kStages - 1) * kStageBytes ? stages_ : at + kStageBytes;
    }
    return sums;
  }

  // A weight's columns are the 16 rows of the instruction, and the input's rows its 8 columns.
  CAR_DEVICE static void multiply_stage(char* from, Sums& sums) {
    const Weights weights(from);
    const Input input(from + kBoxBytes);
    const uint32_t row = lane() % 8, tile = lane() / 8;
    CAR_UNROLL
    for (int k = 0; k < kDepth; k += 32) {
      Array<Word, kRowTiles> b;
      CAR_UNROLL
      for (int r = 0; r < kRowTiles; ++r) {
        b[r] = ptx::load_tiles<false>(input.at(r * kRowsAtOnce + row, k / 8 + tile));
      }
      Array<Word, 2 * kColumnTiles> a;
      CAR_UNROLL
      for (int i = 0; i < 2 * kColumnTiles; ++i) {
        const uint32_t column = i % kColumnTiles * 16 + tile % 2 * 8;
        const uint32_t depth = k + i / kColumnTiles * 16 + tile / 2 * 8;
        a[i] = kTransposed
                   ? ptx::load_tiles<false>(weights.at(row, depth / 8) + column * 2 * kDepth)
                   : ptx::load_tiles<true>(weights.at(row, column / 8) + depth * 2 * kColumns);
      }
      CAR_UNROLL
      for (int i = 0; i < 2 * kColumnTiles * kRowTiles; ++i) {
        const int r = i % kRowTiles, c = i / kRowTiles % kColumnTiles;
        const int half = i / kRowTiles / kColumnTiles;
        ptx::multiply_tiles<kSpec.dtype>(sums[c][r], a[i / kRowTiles], b[r][2 * half],
                                         b[r][2 * half + 1]);
      }
    }
  }

  CAR_DEVICE void add_up(const Sums& sums) const {
    float* own = reinterpret_cast<float*>(stages_) + lane() % 4 * 2 * kPitch + lane() / 4;
    CAR_UNROLL
    for (int i = 0; i < kColumnTiles * kRowTiles * 4; ++i) {
      const int c = i / 4 / kRowTiles, r = i / 4 % kRowTiles;
      float* to = own + (r * kRowsAtOnce + i % 2) * kPitch + c * 16 + i % 4 / 2 * 8;
      *to = sums[c][r][i % 4];
    }
    ptx::sync_block();

    // A row's quads go to the cluster's blocks in turn.
    const uint32_t quads = p_.rows * kQuads, owned = quads / kCluster;
    Quad* inbox = reinterpret_cast<Quad*>(stage(kWarps, 0));
    CAR_NO_UNROLL
    for (uint32_t i = ptx::thread(); i < quads; i += kThreads) {
      auto of_warp = [&](int w) {
        return reinterpret_cast<const Quad*>(stage(w, 0))[i / kQuads * (kPitch / 4) + i % kQuads];
      };
      Quad sum = of_warp(0);
      CAR_UNROLL
      for (int w = 1; w < kWarps; ++w) accumulate(sum.values, of_warp(w).values);
      if (kCluster == 1) store(i, sum);
      Quad* slot = inbox + block() * owned + i / kCluster;
      if (kCluster > 1) ptx::post(i % kCluster, slot, mailbox(), bits_as<Word>(sum));
    }
    if (kCluster == 1) return;
    if (ptx::thread() == 0) ptx::expect_mail(mailbox(), quads * sizeof(Quad));
    // Like a block barrier, this waits only for warps that wait for no other GPU.
    while (!ptx::mail_arrived(mailbox(), 0)) ptx::pause();
    CAR_NO_UNROLL
    for (uint32_t i = ptx::thread(); i < owned; i += kThreads) {
      Quad sum = inbox[i];
      CAR_UNROLL
      for (uint32_t b = 1; b < kCluster; ++b) accumulate(sum.values, inbox[b * owned + i].values);
      store(i * kCluster + block(), sum);
    }
  }

  CAR_DEVICE void store(uint32_t quad, const Quad& sum) const {
    const uint32_t row = quad / kQuads, column = column_ + quad % kQuads * 4;
    const Word word = pack({{sum.values[0], sum.values[1], sum.values[2], sum.values[3]}});
    ptx::store_if<8>(column < weight_.columns, weight_.out + 2 * (row * weight_.columns + column),
                     word);
  }

  const MatmulParams& p_;
  MatmulParams::Weight weight_;
  char* const stages_;  // this warp's
  uint32_t column_;
};

CAR_DEVICE void matmul(const MatmulParams& p) { MatmulBlock(p).run(); }

}  // namespace car
