#include "decoder/key_formats.h"

#include "kernels/latent.h"

namespace intelgemm {
namespace {

constexpr uint16_t kHalfNan = 0x7E00;
constexpr int64_t kHalvesBytes = kBlockKeys * sizeof(uint16_t);  // of one channel of a block

void store_key(const Kernels& kernels, const HeadSizes& sizes, const float* key, bool value_fits,
               uint8_t* block, int slot, uint8_t* scratch) {
  auto* const halves = reinterpret_cast<uint16_t*>(scratch);
  auto* const keys = reinterpret_cast<uint16_t*>(block);
  if (!kernels.attention.to_halves(key, sizes.padded_key(), halves) || !value_fits) halves[0] = kHalfNan;
  for (int i = 0; i < sizes.key; ++i) keys[i * kBlockKeys + slot] = halves[i];
}

}  // namespace

const KeyFormat kHalves = {
    [](const HeadSizes& sizes) { return (sizes.key + sizes.padded_value()) * kHalvesBytes; },
    [](const Kernels& kernels, const HeadSizes& sizes, const float* key, const float* value, uint8_t* block,
       int slot, uint8_t* scratch) {
      auto* const values = reinterpret_cast<uint16_t*>(block + sizes.key * kHalvesBytes);
      const int size = sizes.padded_value();
      const bool fits = kernels.attention.to_halves(value, size, values + slot * size);
      store_key(kernels, sizes, key, fits, block, slot, scratch);
    },
    [](const Kernels& kernels, const HeadSizes& sizes, Attend& work, const uint8_t* block, uint8_t*) {
      work.keys = reinterpret_cast<const uint16_t*>(block);
      work.values = work.keys + sizes.key * kBlockKeys;
      kernels.attention.attend(work);
    }};

const KeyFormat kLatentHalves = {
    [](const HeadSizes& sizes) { return sizes.key * kHalvesBytes; },
    [](const Kernels& kernels, const HeadSizes& sizes, const float* key, const float*, uint8_t* block,
       int slot, uint8_t* scratch) { store_key(kernels, sizes, key, true, block, slot, scratch); },
    [](const Kernels& kernels, const HeadSizes& sizes, Attend& work, const uint8_t* block, uint8_t* scratch) {
      auto* const values = reinterpret_cast<uint16_t*>(scratch);
      work.keys = reinterpret_cast<const uint16_t*>(block);
      work.values = values;
      values_of(work.keys, sizes.value, sizes.padded_value(), values);
      kernels.attention.attend(work);
    }};

}  // namespace intelgemm
