// The FP8 wire format. A warp's 512 values travel as 32 Lamport words of e4m3 codes and, beside
// them, one word of four float32 scales, each for 128 consecutive values. The words travel in the
// order of their lanes, so that a warp's store fills whole lines.
#pragma once

#include "device/stages/codes.cuh"
#include "device/transport/lamport.cuh"

namespace car {

class Fp8Packets {
  static_assert(K * N * kWarp == kPacketValues);
  static constexpr int kPartsPerVector = N / 4;
  static constexpr int kScalesPerSegment = 4 / K;
  static constexpr uint32_t kLanesPerScale = kWarp / kScalesPerSegment;

 public:
  struct Packet {
    Word codes, scales;
  };

  CAR_DEVICE explicit Fp8Packets(Link& link) : link_(link), lamport_(link) {}

  // K neighbouring lanes trade codes, so that lane k of them holds 16 consecutive ones of vector k.
  CAR_DEVICE static Packet encode(const Floats& v) {
    Packet packet{};
    CAR_UNROLL
    for (uint32_t k = 0; k < K; ++k) {
      const uint32_t amax = across_lanes<Largest>(largest_magnitude(v[k]), kLanesPerScale);
      const float scale = dynamic_scale(bits_as<float>(amax));
      const Word codes = dynamic_fp8_codes(v[k], scale);
      CAR_UNROLL
      for (uint32_t i = 0; i < 4; ++i) {
        uint32_t part = ptx::from_lane(codes[i % kPartsPerVector], group() + i / kPartsPerVector);
        if (lane() % K == k) packet.codes[i] = part;
      }
      CAR_UNROLL
      for (int j = 0; j < kScalesPerSegment; ++j) {
        packet.scales[k * kScalesPerSegment + j] =
            ptx::from_lane(bits_as<uint32_t>(scale), j * kLanesPerScale);
      }
    }
    return {sealed(packet.codes), sealed(packet.scales)};
  }

  CAR_DEVICE void send(int peer, uint32_t offset, const Part& part, const Packet& packet) const {
    const Place place(offset, part);
    lamport_.send_if(place.has_codes, lamport_.at(peer, place.codes), packet.codes);
    lamport_.send_if(place.has_scales && lane() == 0, lamport_.at(peer, place.scales),
                     packet.scales);
  }

  // Waits for `count` consecutive rows, adds them in order and clears them. Row i is from rank
  // `sender(i)`.
  template <class Sender>
  CAR_DEVICE Floats take_sum(uint32_t offset, uint32_t stride, int count, const Part& part,
                             Sender sender) const {
    Floats total = empty_sum();
    CAR_NO_UNROLL
    for (int i = 0; i < count; ++i) {
      const Place place(offset + i * stride, part);
      Packet packet{};
      auto peek = [&](bool wanted, uint32_t offset) {
        return ptx::load_relaxed_if(wanted, lamport_.inbox(offset));
      };
      link_.wait(
          [&] {
            packet = {peek(place.has_codes, place.codes), peek(place.has_scales, place.scales)};
            return is_missing(packet.codes) || is_missing(packet.scales);
          },
          [&] { return sender(i); });
      if (link_.failed()) packet.scales = filled(kEmpty);
      add_decoded(total, packet);
      lamport_.clear_if(place.has_codes, lamport_.inbox(place.codes));
      lamport_.clear_if(place.has_scales && lane() == 0, lamport_.inbox(place.scales));
    }
    return total;
  }

 private:
  struct Place {
    uint32_t codes, scales;
    bool has_codes, has_scales;

    CAR_DEVICE Place(uint32_t offset, const Part& part) {
      const int packet = part.first / (K * kWarp);
      const int word = lane() % K * (kWarp / K) + lane() / K;
      codes = offset + packet * kPacketBytes + lane() * kWordBytes;
      scales = offset + packet * kPacketBytes + kWarp * kWordBytes;
      has_codes = packet * kPacketValues + word * kWordBytes < part.columns;
      has_scales = packet * kPacketValues < part.columns;
    }
  };

  CAR_DEVICE static int group() { return lane() / K * K; }

  CAR_DEVICE static void add_decoded(Floats& total, const Packet& packet) {
    CAR_UNROLL
    for (uint32_t k = 0; k < K; ++k) {
      Array<uint32_t, kPartsPerVector> codes{};
      CAR_UNROLL
      for (uint32_t i = 0; i < 4; ++i) {
        uint32_t part = ptx::from_lane(packet.codes[i], group() + k);
        if (lane() % K == i / kPartsPerVector) codes[i % kPartsPerVector] = part;
      }
      const int first = k * kScalesPerSegment, last = first + kScalesPerSegment - 1;
      const uint32_t scale = lane() < kLanesPerScale ? packet.scales[first] : packet.scales[last];
      Values v;
      CAR_UNROLL
      for (int i = 0; i < N; i += 2) {
        const auto pair = from_fp8_pair(codes[i / 4] >> i % 4 * 8);
        v[i] = pair[0];
        v[i + 1] = pair[1];
      }
      accumulate(total[k], scaled(v, bits_as<float>(scale)));
    }
  }

  Link& link_;
  const Lamport lamport_;
};

}  // namespace car
