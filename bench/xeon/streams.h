// Weights and keys are too many to follow line by line. They are followed in *granules* of several lines, and
// read in *bursts*, each of which waits for memory once.
#pragma once

#include "lines.h"

namespace xeon {

constexpr int kGranuleLines = 8;
constexpr int kGranuleBytes = kGranuleLines * kLine;
constexpr int kBurstLines = 32;
constexpr size_t kRecentGranules = 1 << 21;
constexpr double kBurstLatencies = 1.8;  // that a burst from the last-level cache takes

// A granule that may still be in the last-level cache.
struct Recent {
  Address granule;
  int64_t touched;
};
inline Recent* recent;

class Burst {
 public:
  int lines() const { return lines_; }
  int missed_lines() const { return from_memory_ + from_llc_; }

  // With `keeps`, a later read finds the granule in L2.
  void add(Address granule, bool keeps) {
    lines_ += kGranuleLines;
    if (const Copy* copy = find_copy(granule * kGranuleLines)) {
      core->now = larger(core->now, copy->ready);
      return;
    }
    Recent& last = recent[hash(granule) % kRecentGranules];
    const bool is_cached = last.granule == granule && llc_clock() - last.touched < kLlcLines;
    if (is_cached) {
      from_llc_ += kGranuleLines;
    } else {
      from_memory_ += kGranuleLines;
    }
    last = {.granule = granule, .touched = llc_clock()};
    home_ = arena_of(granule * kGranuleBytes);
    if (home_ != core->node) record->remote_weights += kGranuleBytes;
    core->stamp += kGranuleLines;
    if (keeps) keep_copy(granule * kGranuleLines, 0, 0);
  }

  // The arithmetic runs beside the misses.
  void wait(double ns_a_byte) {
    double done = core->now + lines_ * kLine * ns_a_byte;
    if (missed_lines() > 0) wait_for_turn();
    if (from_memory_) done = larger(done, from_memory(home_, from_memory_));
    if (from_llc_) {
      const double latency = xeon_costs.llc[distance(core->node, home_)];
      done = larger(done, larger(core->now + latency * kBurstLatencies, mesh_turn(from_llc_) + latency));
    }
    core->now = done;
    lines_ = 0;
    from_memory_ = 0;
    from_llc_ = 0;
  }

 private:
  int lines_ = 0;
  int from_memory_ = 0;
  int from_llc_ = 0;
  int home_ = 0;  // of the last granule that missed
};

// Reads `bytes` of each of some streams that lie `step` apart.
inline void stream(const void* start, int streams, int64_t step, int64_t bytes, double ns_a_byte,
                   bool keeps) {
  Burst burst;
  for (int64_t at = 0; at < bytes; at += kGranuleBytes) {
    for (int index = 0; index < streams; ++index) {
      // Only granules that start within a piece count, so that neighbouring pieces count none twice.
      const Address first = Address(start) + index * step;
      const Address granule = (first + at + kGranuleBytes - 1) / kGranuleBytes;
      if (granule * kGranuleBytes >= first + bytes || arena_of(granule * kGranuleBytes) < 0) continue;
      burst.add(granule, keeps);
      if (burst.missed_lines() >= kBurstLines) burst.wait(ns_a_byte);
    }
  }
  burst.wait(ns_a_byte);
}

// One of the loads of a byte with which a waiting thread pulls weights into its L2.
inline void look_ahead(Address address) {
  static Burst bursts[kMaxThreads + 1];
  if (address / kLine % kGranuleLines) return;
  Burst& burst = bursts[core->id];
  burst.add(address / kGranuleBytes, true);
  if (burst.lines() >= kBurstLines) burst.wait(0);
}

inline void prefetch(Address address, bool writes) {
  if (!is_active || is_on_own_stack(address)) return;
  const Address line = address / kLine;
  const int home = arena_of(address);
  if (home < 0) {
    request(line, writes);
  } else if (line % kGranuleLines == 0 && !find_copy(line)) {
    wait_for_turn();
    core->stamp += kGranuleLines;
    keep_copy(line, 0, from_memory(home, kGranuleLines));
  }
}

}  // namespace xeon
