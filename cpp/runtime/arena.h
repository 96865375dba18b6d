// Memory for weights. Each node has arenas of huge pages that its layers share: a node's part of a
// layer is often smaller than one huge page, and a mapping for each would exceed vm.max_map_count.
// An arena is touched only as it fills, and a huge page goes back to Linux when nothing lies on it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <vector>

namespace intelgemm {

// Where memory should lie.
struct Home {
  int node = -1;          // -1 leaves the choice to Linux
  std::vector<int> cpus;  // from which to touch the pages first, where binding them is refused
};

struct Arena;

// A block of an arena, which starts on a cache line. The contents are arbitrary.
class Allocation {
 public:
  // Where binding is refused, it touches its pages from their home, unless that is left to `touch_at_home`.
  Allocation(size_t bytes, const Home& home, bool is_touched_later = false);
  Allocation(Allocation&& other) noexcept;
  ~Allocation();

  uint8_t* data() const { return data_; }
  size_t size() const { return size_; }
  bool is_bound() const;  // or needs no place

 private:
  Allocation(size_t bytes, int node);

  Arena* arena_ = nullptr;
  uint8_t* data_ = nullptr;
  size_t size_ = 0;
};

// Touches those of each home's blocks that are not bound, from as many of its CPUs as they are worth.
void touch_at_home(const std::vector<std::vector<const Allocation*>>& blocks, const std::vector<Home>& homes);

// The resident bytes on each node. Throws std::system_error if Linux will not say.
std::map<int, int64_t> placement_of(const std::vector<Allocation>& memory);

}  // namespace intelgemm
