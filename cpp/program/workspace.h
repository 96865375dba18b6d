// Memory that a stage needs only while it runs. One stage runs at a time, so they all use the same.
// An op reserves its sizes when it appends a stage, and asks for addresses when the stage runs, because
// memory that grows moves and loses its contents.
#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include "base/sizes.h"
#include "runtime/pages.h"

namespace intelgemm {

// Equal parts of memory, one for each seat or node. Its own thread touches a part first, which puts it on
// that thread's node. It starts as zeros.
class Parts {
 public:
  explicit Parts(size_t count) : count_(int64_t(count)) {}

  void reserve(int64_t bytes) {
    if (bytes <= each_) return;
    const int64_t each = round_up(2 * bytes, kPage);
    pages_ = Pages(size_t(each * count_), /*huge=*/false);
    each_ = each;
  }
  template <class T = uint8_t>
  T* of(int owner) const {
    return reinterpret_cast<T*>(pages_.data() + owner * each_);
  }

 private:
  int64_t count_;
  int64_t each_ = 0;  // in bytes
  Pages pages_;
};

// Says what a seat's own memory holds, so that a stage need not fill it twice.
struct Label {
  uint64_t stage;
  int64_t contents;

  // Takes on the other's words, and returns whether it said something else until now.
  bool change_to(const Label& other) {
    const Label before = std::exchange(*this, other);
    return before.stage != other.stage || before.contents != other.contents;
  }
};

class alignas(kLinePair) Workspace {
 public:
  explicit Workspace(const std::vector<int>& node_ends)
      : node_rows(node_ends.size()),
        lists(size_t(node_ends.back())),
        chores(node_ends.size()),
        partial_sums(node_ends.size()),
        sum_counters(node_ends.size()),
        private_(size_t(node_ends.back())) {}

  // For each seat alone. A label lies on the line before.
  void reserve_private(int64_t bytes) { private_.reserve(kLine + bytes); }
  uint8_t* private_memory(int seat) const { return private_.of(seat) + kLine; }
  Label& label(int seat) const { return *private_.of<Label>(seat); }

  // For all seats. A stage may leave something here for the stage that its op appends next.
  void reserve_shared(int64_t bytes) { shared_.reserve(size_t(bytes), /*huge=*/true); }
  uint8_t* shared() const { return shared_.data(); }

  // For each node, its copy of a multiply's quantized rows.
  Parts node_rows;
  // The users of these count on finding them as they left them, or else zeroed.
  Parts lists;         // for each seat: the experts' products that it has listed
  Parts chores;        // for each node; see runtime/chores.h
  Parts partial_sums;  // for each node; see ops/partial_sums.h
  Parts sum_counters;  // likewise

 private:
  Parts private_;
  Pages shared_;
};

}  // namespace intelgemm
