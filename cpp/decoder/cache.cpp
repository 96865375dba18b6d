#include "decoder/cache.h"

#include <cstring>

namespace intelgemm {
namespace {

int sections_for(int positions) { return positions > 0 ? section_of((positions - 1) / kBlockKeys) + 1 : 0; }

}  // namespace

int64_t Cache::missing_bytes(int positions) const {
  const int blocks = first_block_of(sections_for(positions)) - first_block_of(section_count());
  return std::max(blocks, 0) * shape_.block_bytes() * shape_.layers * shape_.heads;
}

void Cache::reserve(int positions) {
  const std::vector<Home>& homes = executor_->homes();
  while (section_count() < sections_for(positions)) {
    const int section = section_count(), head = int(sections_.size()) % shape_.heads;
    const int blocks = first_block_of(section + 1) - first_block_of(section);
    sections_.emplace_back(size_t(blocks * shape_.block_bytes() * shape_.layers),
                           homes[size_t(shape_.node_of(head, section, int(homes.size())))]);
  }
}

std::unique_ptr<Cache> Cache::copy(int positions) const {
  auto twin = std::make_unique<Cache>(executor_, shape_);
  twin->reserve(positions);
  for (size_t i = 0; i < twin->sections_.size(); ++i)
    std::memcpy(twin->sections_[i].data(), sections_.at(i).data(), sections_[i].size());
  return twin;
}

}  // namespace intelgemm
