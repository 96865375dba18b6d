// The whole model, as one unit, and the record that it keeps of each stage. Start with README.md.
//
// With XEON_REAL_TIME nothing is instrumented. The caller then does every share of each stage itself, and the
// records have the real clock.
#include <cstring>

#include "runtime/loader.h"
#include "runtime/stage.h"
#include "runtime/team.h"
#include "system.h"
#if !defined(XEON_REAL_TIME)
#include "accesses.h"
#endif

namespace xeon {
namespace {

#if defined(XEON_REAL_TIME)
constexpr bool kIsRealTime = true;
#else
constexpr bool kIsRealTime = false;
#endif

double pass_start;

double clock_ns() {
  if (kIsRealTime) return real_ns();
  wait_for_loads();
  return core->now;
}

// Pushes the caller's data out of its real caches, as weights would.
void sweep(size_t bytes) {
  constexpr size_t kJunkBytes = 256 << 20;
  static volatile char* const junk = static_cast<char*>(std::memset(zeroed<char>(kJunkBytes), 1, kJunkBytes));
  static size_t at;
  for (size_t line = 0; line < bytes / kLine; ++line) {
    at = (at + kLine) % kJunkBytes;
    (void)junk[at];
  }
}

// Passes stages on to the team, and starts a record for each.
class Recorder final : public StageSource {
 public:
  explicit Recorder(StageSource& stages) : stages_(stages) {}

  const Stage* next() override {
    const double start = clock_ns();
    record->end = start;
    if (xeon_record_count == kMaxRecords) {
      std::fputs("a token has too many stages to record\n", stderr);
      std::abort();
    }
    record = &xeon_records[xeon_record_count++];
    const Stage* const stage = stages_.next();
    record->start = start;
    record->serial = clock_ns() - start;
    if (stage) {
      record->shares = stage->shares;
      record->bytes = double(stage->bytes);
      std::snprintf(record->task, sizeof record->task, "%s", stage->task->name());
    } else {
      --xeon_record_count;
      record = &no_record;
    }
    return stage;
  }
  const Lookahead* weights() const override { return stages_.weights(); }

 private:
  StageSource& stages_;
};

// Does every share on the caller, whose caches lose their contents after each stage that a team would share.
void run_alone(int seats, StageSource& stages) {
  static Board board(seats);
  static uint64_t serial;
  static Upcoming nothing;
  static Loader loader(nothing, /*seat=*/0, seats, /*bytes=*/0);
  while (const Stage* stage = stages.next()) {
    ++serial;
    const Ticket ticket(serial, stage->shares, stage->chunks, /*last=*/false);
    for (int share = 0; share < stage->shares; ++share) {
      Claim claim(board, ticket, loader, share, /*from_back=*/false);
      stage->task->run(share, claim);
    }
    if (stage->shares > 1) sweep(8 << 20);
  }
}

}  // namespace
}  // namespace xeon

extern "C" {
using namespace xeon;

void xeon_start() {
  directory = zeroed<Entry>(kDirectoryEntries);
  recent = zeroed<Recent>(kRecentGranules);
  bound_nodes = static_cast<int8_t*>(std::calloc(kHugePages, 1));
  place_core(cores[0], 0);
}

// A real token reads far more than the caches hold, so each starts with them cold.
void xeon_begin_token() {
  std::memset(xeon_records, 0, sizeof xeon_records);
  xeon_record_count = 0;
  dram_lines += kLlcLines * xeon_nodes;
  for (Core* each = cores; each != cores + core_count; ++each) {
    each->stamp += kL2Lines;
    each->stage_seen = -1;
  }
  if (kIsRealTime) sweep(128 << 20);
}

// Program::restart, which is the first thing that a pass does.
void __real__ZN9intelgemm7Program7restartEPNS_5TraceE(void* program, void* trace);
void __wrap__ZN9intelgemm7Program7restartEPNS_5TraceE(void* program, void* trace) {
  is_active = !kIsRealTime;
  cores[0].stack = static_cast<char*>(__builtin_frame_address(0)) - kStackBytes;
  pass_start = clock_ns();
  __real__ZN9intelgemm7Program7restartEPNS_5TraceE(program, trace);
}

// Team::run, which is the last.
void __real__ZN9intelgemm4Team3runERNS_11StageSourceE(Team* team, StageSource& stages);
void __wrap__ZN9intelgemm4Team3runERNS_11StageSourceE(Team* team, StageSource& stages) {
  xeon_build_ns = clock_ns() - pass_start;
  Recorder recorder(stages);
  if (kIsRealTime) {
    run_alone(team->size(), recorder);
  } else {
    __real__ZN9intelgemm4Team3runERNS_11StageSourceE(team, recorder);
  }
  is_active = false;
}
}
