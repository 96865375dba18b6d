// One thread's look-ahead. Whenever the thread waits, it goes on from where it stopped, through its shares of
// as many stages as fit its L2 cache. So memory stays busy during the stages that read little.
#pragma once

#include <cstdint>

#include "base/sizes.h"
#include "runtime/board.h"
#include "runtime/lookahead.h"
#include "runtime/upcoming.h"
#include "runtime/waiting.h"

namespace intelgemm {

class alignas(kLinePair) Loader {
 public:
  Loader(const Upcoming& upcoming, int seat, int seats, int64_t bytes)
      : upcoming_(upcoming), seat_(seat), seats_(seats), budget_(bytes / kLine) {}

  // From now on it loads what `expect` names for this stage or the next, and then the upcoming weights from
  // `first` on.
  void aim(uint64_t stage, uint64_t first, int64_t spin_ns) {
    stage_ = stage;
    first_ = first;
    spin_ns_ = spin_ns;
  }

  // Room for the spans of weights that only a task can know, which it then passes to `expect`.
  Span* expected_spans() { return expected_spans_; }
  void expect(uint64_t stage, const Lookahead& weights) {
    expected_ = weights;
    expected_stage_ = stage;
    expected_done_ = 0;
  }

  // Loads what it is aimed at. Returns false if `stop` came true before there was nothing left to load.
  template <class Stop>
  bool load(Stop&& stop) {
    const bool is_expected_soon = expected_stage_ == stage_ || expected_stage_ == stage_ + 1;
    if (is_expected_soon && !load_share(expected_, expected_done_, stop)) return false;
    if (number_ < first_) move_to(first_);
    int64_t held = 0;
    for (uint64_t number = first_; number < number_; ++number) held += lines_done(number);

    Lookahead weights;
    Span spans[Lookahead::kMaxSpans];
    while (held < budget_ && number_ + 1 < first_ + Upcoming::kSlots) {
      if (!upcoming_.read(number_, seat_, seats_, weights, spans)) break;
      int64_t& done = done_[number_ % Upcoming::kSlots];
      const int64_t room = budget_ - held;
      auto is_full = [&done, room] { return done >= room; };
      if (is_full()) return true;
      if (!load_share(weights, done, [&] { return is_full() || stop(); })) return is_full();
      done += weights.unknown;  // they will pass through L2 before any later ones are used
      held += done;
      move_to(number_ + 1);
      if (stop()) return false;
    }
    return true;
  }

  // Loads the end of the caller's next share, if this is the thread that will take it over. The caller has
  // little time to load it between calls.
  template <class Stop>
  void load_for_caller(int caller, Stop&& stop) const {
    Lookahead weights;
    Span spans[Lookahead::kMaxSpans];
    if (!upcoming_.read(first_, caller, seats_, weights, spans)) return;
    if (!owns_a_share(seat_, seats_, weights.shares)) return;
    const int share = first_share_from(seat_, seats_, weights.shares);
    const int neighbour = (share + 1) % weights.shares;
    if (neighbour == share || neighbour != first_share_from(caller, seats_, weights.shares)) return;
    int64_t done = 0;
    weights.load(neighbour, budget_ - lines_done(first_), Lookahead::Portion::tail, done, stop);
  }

  // Waits until `ready`, and loads meanwhile. It is for a task that needs what another thread is making.
  template <class Ready>
  void wait(Ready&& ready) {
    if (ready()) return;
    const int64_t start = now_ns();
    if (load(ready)) wait_until(spin_ns_, ready);
    waited_ns_ += now_ns() - start;
  }
  int64_t waited_ns() const { return waited_ns_; }

 private:
  int64_t lines_done(uint64_t number) const { return done_[number % Upcoming::kSlots]; }
  void move_to(uint64_t number) {
    number_ = number;
    done_[number % Upcoming::kSlots] = 0;
  }

  template <class Stop>
  bool load_share(const Lookahead& weights, int64_t& done, Stop&& stop) const {
    if (!owns_a_share(seat_, seats_, weights.shares)) return true;
    const int share = first_share_from(seat_, seats_, weights.shares);
    return weights.load(share, budget_, Lookahead::Portion::whole, done, stop);
  }

  const Upcoming& upcoming_;
  const int seat_;
  const int seats_;
  const int64_t budget_;  // in lines

  // What it is aimed at.
  uint64_t stage_ = 0;
  uint64_t first_ = 0;
  int64_t spin_ns_ = 0;

  int64_t waited_ns_ = 0;
  uint64_t number_ = 0;                  // of the upcoming weights that it is at
  int64_t done_[Upcoming::kSlots] = {};  // the lines that it has loaded, of those and of the ones before

  uint64_t expected_stage_ = 0;
  int64_t expected_done_ = 0;
  Lookahead expected_;
  Span expected_spans_[Lookahead::kMaxSpans];
};

}  // namespace intelgemm
