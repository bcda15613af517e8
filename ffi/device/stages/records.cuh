// Rows that have owners: where each lies among all rows, and its results as one record.
#pragma once

#include "device/stages/quantize.cuh"

namespace car {

constexpr int kRecordWords = RecordSections(kSpec).words();
constexpr uint32_t kRecordBytes = RecordSections(kSpec).bytes();

// Where one word of a row's record lives in the results.
struct RecordWord {
  char* at;
  int bytes;
  uint32_t stride;  // between groups of four bytes
  // All ones is a legal word of FP4 or int8 codes, or of e8m0 scales. XOR with this mask moves the
  // word that the quantiser never produces onto it.
  uint32_t mask;

  CAR_DEVICE static RecordWord of(const Params& p, uint64_t row, int word) {
    if constexpr (kSpec.program) return of_program(static_cast<const ProgramParams&>(p), row, word);
    constexpr RecordSections s(kSpec);
    if (word < s.first_quant_word()) {
      const int done = word * kWordBytes;
      return {own(p.out_norm) + row * s.norm + done, s.norm - done, 4, 0};
    }
    const Quant quant = kSpec.quant;
    if (word < s.first_scale_word()) {
      const int done = (word - s.first_quant_word()) * kWordBytes;
      const uint32_t never = kSpec.fp4()                    ? kFp4NegativeZeros
                             : quant == Quant::kDynamicInt8 ? 0x80808080
                                                            : 0xFFFFFFFF;
      return {own(p.out_quant) + row * s.quant + done, s.quant - done, 4, ~never};
    }
    const int done = (word - s.first_scale_word()) * kWordBytes;
    const bool floats = kSpec.float_scales();
    char* at = floats ? float_scale(p, row, done / 4) : scale_byte(p, row, done);
    return {at, s.scales - done, scale_stride(p),
            floats || quant == Quant::kNvFp4 ? 0 : ~0xFEFEFEFE};
  }

  // Its gathered results are all floats, and each starts at a word of the record.
  CAR_DEVICE static RecordWord of_program(const ProgramParams& p, uint64_t row, int word) {
    RecordWord found{};
    int done = word * kWordBytes;
    CAR_UNROLL
    for (int i = 0; i < kSpec.program_results; ++i) {
      const int bytes = p.record_bytes[i];
      if (done >= 0 && done < bytes)
        found = {own(p.results[i]) + row * bytes + done, bytes - done, 4};
      done -= round_up(bytes, kWordBytes);
    }
    return found;
  }

  CAR_DEVICE bool whole() const { return stride == 4 && is_whole(at, bytes, kWordBytes); }
  CAR_DEVICE Word load() const {
    return whole() ? ptx::load_if(true, at) : load_bytes(at, bytes, stride);
  }

  CAR_DEVICE void store(Word w) const {
    whole() ? ptx::store_if<kWordBytes, kSpec.pipelined()>(true, at, w)
            : store_bytes(at, w, bytes, stride);
  }

  CAR_DEVICE Word masked(Word w) const {
    return {{w[0] ^ mask, w[1] ^ mask, w[2] ^ mask, w[3] ^ mask}};
  }
};

CAR_DEVICE uint32_t in_one_run(const Params& p, uint32_t owner, uint32_t in_share) {
  return owner * p.shard_rows + in_share;
}

// The ranks' runs of rows may take turns.
CAR_DEVICE uint32_t among_all_rows(const Params& p, uint32_t owner, uint32_t in_share) {
  if (!kSpec.in_runs) return in_one_run(p, owner, in_share);
  return (in_share / p.run_rows * (kWorld - 1) + owner) * p.run_rows + in_share;
}

}  // namespace car
