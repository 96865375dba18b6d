// Memory that a stage needs only while it runs. One stage runs at a time, so they all use the same.
// An op reserves its sizes when it appends a stage, and asks for addresses when the stage runs, because
// memory that grows moves and loses its contents.
#pragma once

#include "base/sizes.h"
#include "runtime/pages.h"

namespace intelgemm {

class alignas(kLinePair) Workspace {
 public:
  explicit Workspace(int seats) : seats_(seats) {}

  // For each seat alone. Its own thread touches it first, which puts it on that thread's node.
  void reserve_own(int64_t bytes) {
    if (kLine + bytes <= own_bytes_) return;
    const int64_t each = round_up(2 * (kLine + bytes), kPage);
    own_ = Pages(size_t(each * seats_), false);
    own_bytes_ = each;
  }
  uint8_t* own(int seat) const { return own_.data() + seat * own_bytes_ + kLine; }
  // Says what the seat's memory holds, for a stage that would not fill it twice. See Program::new_labels.
  uint64_t& label(int seat) const { return *reinterpret_cast<uint64_t*>(own(seat) - kLine); }

  // For all seats. A stage may leave something here for the stage that its op appends next.
  void reserve_shared(int64_t bytes) { shared_.reserve(size_t(bytes), true); }
  uint8_t* shared() const { return shared_.data(); }

  // For the multiply's partial sums. It counts on finding their progress as it left it, or else zeroed.
  void reserve_partial_sums(int64_t progress_bytes, int64_t bytes) {
    progress_.reserve(size_t(progress_bytes), false);
    partial_sums_.reserve(size_t(bytes), false);
  }
  uint8_t* progress() const { return progress_.data(); }
  uint8_t* partial_sums() const { return partial_sums_.data(); }

 private:
  int64_t seats_, own_bytes_ = 0;
  Pages own_, shared_, progress_, partial_sums_;
};

}  // namespace intelgemm
