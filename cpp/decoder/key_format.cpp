#include "decoder/key_format.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "ops/rows.h"

namespace intelgemm {
namespace {

constexpr uint16_t kBfloatNan = 0x7FC0;

uint16_t bfloat_bits(float exact) { return uint16_t(load<uint32_t>(&exact) >> 16); }

// Where a position's first quad lies in a plane of keys. Its other quads follow a line apart.
int key_offset(int slot, int size) {
  const int panel = slot / kPanelWidth;
  const int channel = slot % kPanelWidth;
  return panel * kPanelWidth * size + channel * kQuadInputs;
}

void write_key(const int8_t* key, int size, uint8_t* plane, int slot) {
  constexpr uint32_t kAdds128 = 0x80808080;  // to each byte, by an exclusive or
  uint8_t* quad = plane + key_offset(slot, size);
  for (int first = 0; first < size; first += kQuadInputs) {
    store(quad, load<uint32_t>(key + first) ^ kAdds128);
    quad += kLine;
  }
}

void write_value(const int8_t* value, int size, uint8_t* plane, int slot) {
  uint8_t* panel = plane + slot / kQuadInputs * kLine + slot % kQuadInputs;
  for (int first = 0; first < size; first += kPanelWidth) {
    for (int i = 0; i < kPanelWidth; ++i) panel[i * kQuadInputs] = uint8_t(value[first + i]);
    panel += kPanelWidth * kBlockKeys;
  }
}

}  // namespace

KeyFormat::KeyFormat(int key_size, int value_size, bool is_latent, int planes)
    : sizes_{is_latent ? value_size : key_size, is_latent ? key_size - value_size : value_size},
      planes_(planes),
      is_latent_(is_latent) {
  // AMX reads on to the end of a tile of keys, which must still be in the block.
  const bool ends_with_keys = is_latent || value_size == 0;
  const int last = key_parts() - 1;
  const int64_t overhang = (round_up(sizes_[last], kLine) - padded_size(last)) * kPanelWidth;
  scales_offset_ = int(part_bytes(0) + part_bytes(1) + (ends_with_keys ? overhang : 0));
}

void KeyFormat::store(const Kernels& kernels, const float* floats, uint8_t* block, int slot) const {
  auto* const scales = reinterpret_cast<uint16_t*>(block + scales_offset_);
  alignas(kLine) int8_t quantized[2 * kMaxHeadSize];
  uint8_t* to = block;
  for (int part = 0; part < kParts; ++part) {
    const float scale = quantize(kernels, part, floats, quantized);
    scales[part * kBlockKeys + slot] = bfloat_bits(scale);
    if (std::isnan(scale)) scales[slot] = kBfloatNan;  // the first part's, which reaches the scores
    const int size = padded_size(part);
    for (int plane = 0; plane < planes_; ++plane) {
      const int8_t* const from = quantized + plane * round_up(size, kLine);
      if (part < key_parts()) {
        write_key(from, size, to, slot);
      } else {
        write_value(from, size, to, slot);
      }
      to += plane_bytes(part);
    }
  }
}

void KeyFormat::copy_latent(const uint8_t* from, int from_slot, uint8_t* to, int to_slot) const {
  int plane_start = 0;
  for (int part = 0; part < kParts; ++part) {
    const int64_t scales = scales_offset_ + part * kBlockKeys * kScaleBytes;
    std::memcpy(to + scales + to_slot * kScaleBytes, from + scales + from_slot * kScaleBytes, kScaleBytes);
    const int size = padded_size(part);
    for (int plane = 0; plane < planes_; ++plane) {
      const uint8_t* const source = from + plane_start + key_offset(from_slot, size);
      uint8_t* const target = to + plane_start + key_offset(to_slot, size);
      for (int at = 0; at < size * kPanelWidth; at += kLine)
        std::memcpy(target + at, source + at, kQuadInputs);
      plane_start += size * kBlockKeys;
    }
  }
}

int64_t KeyFormat::queries_bytes(const Kernels& kernels, int count) const {
  int64_t bytes = 0;
  for (int part = 0; part < key_parts(); ++part) bytes += query_part_bytes(kernels, part, count);
  return bytes;
}

void KeyFormat::place_queries(const Kernels& kernels, Attend& work, int count, uint8_t* memory) const {
  work.planes = planes_;
  work.parts = key_parts();
  for (int part = 0; part < work.parts; ++part) {
    work.queries[part] = {.x = memory + scales_bytes(count),
                          .stride = encoded_stride(kernels, sizes_[part]),
                          .scales = reinterpret_cast<RowScale*>(memory)};
    memory += query_part_bytes(kernels, part, count);
  }
}

void KeyFormat::set_query(const Kernels& kernels, Attend& work, int index, const float* query,
                          float factor) const {
  alignas(kLine) int8_t quantized[2 * kMaxHeadSize];
  for (int part = 0; part < work.parts; ++part) {
    const Queries& queries = work.queries[part];
    const int lines = int(ceil_div(sizes_[part], kLine));
    RowScale scale = {};
    scale.scale = quantize(kernels, part, query, quantized) * factor;
    for (int plane = 0; plane < planes_; ++plane) {
      const Encode whole_row = {.q = quantized + plane * lines * kLine,
                                .high = nullptr,
                                .first = 0,
                                .count = lines * kLine,
                                .row = queries.x + (index * planes_ + plane) * queries.stride,
                                .lines = lines};
      scale.offset[plane] = kernels.of(Arithmetic::int8).encode(whole_row);
    }
    queries.scales[index] = scale;
  }
}

// The scales come first, and then the rows. AMX may touch a tile of rows beyond the last.
int64_t KeyFormat::query_part_bytes(const Kernels& kernels, int part, int count) const {
  return scales_bytes(count) + (count + kAmxRows) * planes_ * encoded_stride(kernels, sizes_[part]);
}

// Returns the part's scale. The kernel works in place and on whole lines, so it gets a padded copy.
float KeyFormat::quantize(const Kernels& kernels, int part, const float* floats, int8_t* quantized) const {
  const int size = sizes_[part];
  alignas(kLine) float padded[kMaxHeadSize];
  std::copy_n(floats + part * sizes_[0], size, padded);
  std::fill(padded + size, padded + round_up(size, kLine), 0.0f);
  return kernels.attention.quantize(padded, padded_size(part), planes_, quantized);
}

}  // namespace intelgemm
