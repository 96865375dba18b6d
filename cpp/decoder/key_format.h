// How one key head's keys and values lie in a block of kBlockKeys positions, and so how they are stored and
// attended to. kernels/attend.h has the arithmetic.
//
// A block has two *parts*, and then a bfloat16 scale for each part of each position. A part has one plane or
// two. Usually the parts are the keys and the values. In latent attention a value is the start of its key.
// There the parts are that start and the rest of the key, and values are *repacked* from the first part.
#pragma once

#include <cstring>

#include "ops/rows.h"

namespace intelgemm {

constexpr int kMaxHeadSize = 4096;

constexpr uint16_t kBfloatNan = 0x7FC0;

inline uint16_t bfloat_bits(float exact) { return uint16_t(load<uint32_t>(&exact) >> 16); }

// Where a position's first quad lies in a plane of keys. Its other quads follow a line apart.
inline int key_offset(int slot, int size) {
  return slot / kPanelWidth * kPanelWidth * size + slot % kPanelWidth * kQuadInputs;
}

class KeyFormat {
 public:
  KeyFormat(int key, int value, bool is_latent, int planes)
      : sizes_{is_latent ? value : key, is_latent ? key - value : value},
        planes_(planes),
        is_latent_(is_latent) {
    // AMX reads on to the end of a tile of keys, which must still be in the block.
    const int64_t overhang =
        is_latent || value == 0 ? (round_up(sizes_[is_latent], kLine) - padded(is_latent)) * kPanelWidth : 0;
    scales_offset_ = int(part_bytes(0) + part_bytes(1) + overhang);
  }

  int key_size() const { return is_latent_ ? sizes_[0] + sizes_[1] : sizes_[0]; }
  int value_size() const { return sizes_[!is_latent_]; }
  int padded_value() const { return padded(!is_latent_); }
  int64_t block_bytes() const { return scales_offset_ + 2 * kBlockKeys * int64_t(sizeof(uint16_t)); }
  // What storing so many positions touches: about one line for each three values of a key.
  int64_t stored_bytes(int count) const { return int64_t(count) * key_size() * kLine / 3; }
  int64_t repacked_bytes() const { return is_latent_ ? part_bytes(0) : 0; }

  // `parts` has the floats of both, end to end. If some are not finite, the scores of that position become
  // NaN. So that reaches the queries that see it, and no others.
  // Keys are int8 weights with a channel for each position. Values have an input for each, and no offset.
  void store(const Kernels& kernels, const float* parts, uint8_t* block, int slot) const {
    auto* const scales = reinterpret_cast<uint16_t*>(block + scales_offset_);
    alignas(kLine) int8_t q[2 * kMaxHeadSize];
    for (int part = 0; part < 2; ++part) {
      const float scale = quantize(kernels, part, parts, q);
      scales[part * kBlockKeys + slot] = bfloat_bits(scale);
      if (scale != scale) scales[slot] = kBfloatNan;
      const int size = padded(part);
      for (int plane = 0; plane < planes_; ++plane, block += size * kBlockKeys) {
        const int8_t* const from = q + plane * round_up(size, kLine);
        if (part == 1 && !is_latent_) {
          uint8_t* to = block + slot / kQuadInputs * kLine + slot % kQuadInputs;
          for (int first = 0; first < size; first += kPanelWidth, to += kPanelWidth * kBlockKeys)
            for (int i = 0; i < kPanelWidth; ++i) to[i * kQuadInputs] = uint8_t(from[first + i]);
          continue;
        }
        uint8_t* to = block + key_offset(slot, size);
        for (int first = 0; first < size; first += kQuadInputs, to += kLine)
          intelgemm::store(to, load<uint32_t>(from + first) ^ 0x80808080);
      }
    }
  }

  // One position of a block, in latent attention.
  void copy_latent(const uint8_t* from, int from_slot, uint8_t* to, int to_slot) const {
    for (int part = 0, start = 0; part < 2; ++part) {
      const int size = padded(part), scales = scales_offset_ + 2 * part * kBlockKeys;
      std::memcpy(to + scales + 2 * to_slot, from + scales + 2 * from_slot, 2);
      for (int plane = 0; plane < planes_; ++plane, start += size * kBlockKeys) {
        const uint8_t* const source = from + start + key_offset(from_slot, size);
        uint8_t* const target = to + start + key_offset(to_slot, size);
        for (int i = 0; i < size * kPanelWidth; i += kLine) std::memcpy(target + i, source + i, kQuadInputs);
      }
    }
  }

  void repack(const Kernels& kernels, const uint8_t* block, uint8_t* values) const {
    for (int64_t at = 0; at < repacked_bytes(); at += padded(0) * kBlockKeys)
      kernels.attention.keys_to_values(block + at, padded(0), values + at);
  }

  // Makes `work` ready for up to `count` queries, which will take `queries_bytes` of `memory`.
  void start(const Kernels& kernels, Attend& work, int count, uint8_t* memory) const {
    work.planes = planes_;
    work.parts = 1 + is_latent_;
    for (int part = 0; part < work.parts; memory += query_part_bytes(kernels, part++, count)) {
      work.queries[part] = {memory + scales_bytes(count), encoded_stride(kernels, sizes_[part]),
                            reinterpret_cast<RowScale*>(memory)};
    }
  }

  int64_t queries_bytes(const Kernels& kernels, int count) const {
    return query_part_bytes(kernels, 0, count) + (is_latent_ ? query_part_bytes(kernels, 1, count) : 0);
  }

  // `factor` multiplies its scores.
  void set_query(const Kernels& kernels, Attend& work, int index, const float* query, float factor) const {
    alignas(kLine) int8_t q[2 * kMaxHeadSize];
    for (int part = 0; part < work.parts; ++part) {
      const Queries& queries = work.queries[part];
      const int lines = int(ceil_div(sizes_[part], kLine));
      RowScale scale{quantize(kernels, part, query, q) * factor, {}};
      for (int plane = 0; plane < planes_; ++plane) {
        uint8_t* const row = queries.x + (index * planes_ + plane) * queries.stride;
        scale.offset[plane] = kernels.for_format[kInt8Id].encode(
            {q + plane * lines * kLine, nullptr, 0, lines * kLine, row, lines});
      }
      queries.scales[index] = scale;
    }
  }

  // `repacked` is read only in latent attention.
  void attend(const Kernels& kernels, Attend& work, const uint8_t* block, const uint8_t* repacked) const {
    work.scales = reinterpret_cast<const uint16_t*>(block + scales_offset_);
    work.keys[0] = {block, work.scales, padded(0)};
    work.keys[1] = {block + part_bytes(0), work.scales + kBlockKeys, padded(1)};
    work.values = is_latent_ ? Stored{repacked, work.scales, padded(0)} : work.keys[1];
    kernels.attention.attend(work);
  }

 private:
  int padded(int part) const { return int(round_up(sizes_[part], kPanelWidth)); }
  int64_t part_bytes(int part) const { return int64_t(planes_) * padded(part) * kBlockKeys; }
  int64_t query_part_bytes(const Kernels& kernels, int part, int count) const {
    return scales_bytes(count) + (count + kAmxRows) * planes_ * encoded_stride(kernels, sizes_[part]);
  }

  float quantize(const Kernels& kernels, int part, const float* parts, int8_t* q) const {
    alignas(kLine) float x[kMaxHeadSize];
    std::fill(std::copy_n(parts + part * sizes_[0], sizes_[part], x), x + round_up(sizes_[part], kLine), 0);
    return kernels.attention.quantize(x, padded(part), planes_, q);
  }

  int sizes_[2];
  int planes_;
  int scales_offset_;
  bool is_latent_;
};

}  // namespace intelgemm
