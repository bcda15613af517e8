// The quantisers of ffi/device/stages/codes.cuh for ctypes, a thread's eight values at a time.
#include <algorithm>

#include "any_spec.h"
#include "device/stages/codes.cuh"

using namespace car;

// `scales` gets 32 bits for each block, and `codes` a word for each word of `values`.
extern "C" void quantise(const char* name, const Word* values, int words, int block_words,
                         float given_scale, Word* codes, uint32_t* scales) {
  auto is = [&](const char* other) { return strcmp(name, other) == 0; };
  auto y = [&](int i) { return unpack(values[i]); };
  const float gain = ptx::reciprocal(given_scale);
  for (int first = 0; first < words; first += block_words) {
    const int end = first + block_words;
    uint32_t amax = 0;
    for (int i = first; i < end; ++i) amax = std::max(amax, largest_magnitude(y(i)));
    const float dynamic = dynamic_scale(finite_amax(amax));
    for (int i = first; i < end; ++i) {
      BlockCodes q{};
      if (is("FP8")) q.codes = fp8_codes(scaled(y(i), gain));
      if (is("DynamicFP8")) q = {dynamic_fp8_codes(y(i), dynamic), bits_as<uint32_t>(dynamic)};
      if (is("MXFP8")) q = mxfp8_codes(y(i), amax);
      if (is("NVFP4")) q = nvfp4_codes(y(i), amax, gain);
      codes[i] = q.codes;
      scales[first / block_words] = q.scale;
    }
  }
}
