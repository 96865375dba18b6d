// One thread's look-ahead. Whenever the thread waits, it goes on from where it stopped, through its shares of
// as many stages as fit its L2 cache. So memory stays busy during the stages that read little.
// Chores, at the end, are the work during which the other threads of a stage load.
#pragma once

#include "runtime/lookahead.h"
#include "runtime/waiting.h"

namespace intelgemm {

class alignas(kLinePair) Loader {
 public:
  Loader(const Upcoming& upcoming, int seat, int seats, int64_t bytes)
      : upcoming_(upcoming), seat_(seat), seats_(seats), budget_(bytes / kLine) {}

  // From now on it loads what `expect` names for this stage, and then the upcoming weights from `first` on.
  void aim(uint64_t stage, uint64_t first, int64_t spin_ns) {
    stage_ = stage;
    first_ = first;
    spin_ns_ = spin_ns;
  }

  // Room for the spans of weights that only a task can know, which it then passes to `expect`.
  Span* own_spans() { return own_spans_; }
  void expect(uint64_t stage, const Lookahead& weights) {
    own_ = weights;
    own_stage_ = stage;
    own_done_ = 0;
  }

  // Returns false if `stop` came true before there was nothing left to load.
  template <class Stop>
  bool load(Stop&& stop) {
    if (own_stage_ == stage_ && !load_share(own_, own_done_, stop)) return false;
    if (number_ < first_) {
      number_ = first_;
      done_[number_ % Upcoming::kSlots] = 0;
    }
    int64_t held = 0;
    for (uint64_t number = first_; number < number_; ++number) held += done_[number % Upcoming::kSlots];
    Lookahead weights;
    Span spans[Lookahead::kMaxSpans];
    while (held < budget_ && number_ + 1 < first_ + Upcoming::kSlots &&
           upcoming_.read(number_, seat_, seats_, weights, spans)) {
      int64_t& done = done_[number_ % Upcoming::kSlots];
      auto is_full = [&, room = budget_ - held] { return done >= room; };
      if (is_full() || !load_share(weights, done, [&] { return is_full() || stop(); })) return is_full();
      done += weights.unknown;  // they will pass through L2 before any later ones are used
      held += done;
      done_[++number_ % Upcoming::kSlots] = 0;
      if (stop()) return false;
    }
    return true;
  }

  // The caller has little time to load its share between calls, so the thread that takes over its end does.
  template <class Stop>
  void load_for_caller(int caller, Stop&& stop) const {
    Lookahead weights;
    Span spans[Lookahead::kMaxSpans];
    if (!upcoming_.read(first_, caller, seats_, weights, spans) ||
        !owns_a_share(seat_, seats_, weights.shares))
      return;
    const int own = first_share_from(seat_, seats_, weights.shares), next = (own + 1) % weights.shares;
    int64_t done = 0;
    if (next != own && next == first_share_from(caller, seats_, weights.shares))
      weights.load(next, budget_ - done_[first_ % Upcoming::kSlots], true, done, stop);
  }

  // For a task that needs what another thread of its stage is making.
  template <class Ready>
  void wait(Ready&& ready) {
    if (ready()) return;
    waited_ns_ -= now_ns();
    if (load(ready)) wait_until(spin_ns_, ready);
    waited_ns_ += now_ns();
  }
  int64_t waited_ns() const { return waited_ns_; }

 private:
  template <class Stop>
  bool load_share(const Lookahead& weights, int64_t& done, Stop&& stop) const {
    return !owns_a_share(seat_, seats_, weights.shares) ||
           weights.load(first_share_from(seat_, seats_, weights.shares), budget_, false, done, stop);
  }

  const Upcoming& upcoming_;
  const int seat_, seats_;
  const int64_t budget_;  // in lines
  uint64_t stage_ = 0, first_ = 0;
  int64_t spin_ns_ = 0, waited_ns_ = 0;
  uint64_t number_ = 0;                  // of the weights that it is at
  int64_t done_[Upcoming::kSlots] = {};  // the lines that it has loaded, of those and of the ones before
  uint64_t own_stage_ = 0;
  int64_t own_done_ = 0;
  Lookahead own_;
  Span own_spans_[Lookahead::kMaxSpans];
};

// *Chores* are a few pieces of work that several threads of one stage all need done, such as quantizing a
// node's copy of the rows. Each is done once, and needs no stage of its own.
//
// Some of the threads are *eager*, and claim chores at once. The others load their weights meanwhile, so
// memory is not idle. They claim chores too if that takes long, since an eager thread may be asleep.
// Lives in zeroed memory. Each word carries the stage's serial number, so nothing is reset.
class Chores {
 public:
  // Calls work(index) for those that this thread gets. Returns once all `count` of them are done.
  template <class Work>
  void complete(Claim& claim, int count, bool is_eager, Work&& work) {
    const uint64_t none = claim.serial() << 16, all = none + uint64_t(count);
    auto is_done = [&] { return done_.load(std::memory_order_acquire) == all; };
    if (is_done()) return;
    if (!is_eager) {
      const int64_t deadline = now_ns() + kPatienceNs;
      claim.loader().wait([&] { return is_done() || now_ns() >= deadline; });
      if (is_done()) return;
    }
    for (uint64_t old = claimed_.load(kRelaxed); old != all;) {
      const uint64_t next = std::max(old, none);
      if (!claimed_.compare_exchange_weak(old, next + 1, kRelaxed)) continue;
      work(int(next - none));
      uint64_t done = done_.load(kRelaxed);
      while (!done_.compare_exchange_weak(done, std::max(done, none) + 1, std::memory_order_release)) {
      }
      old = claimed_.load(kRelaxed);
    }
    claim.loader().wait(is_done);
  }

 private:
  static constexpr int64_t kPatienceNs = 3000;

  alignas(kLinePair) std::atomic<uint64_t> claimed_;
  alignas(kLinePair) std::atomic<uint64_t> done_;
};

}  // namespace intelgemm
