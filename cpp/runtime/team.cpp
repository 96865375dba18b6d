#include "runtime/team.h"

#include <sched.h>

#include <exception>

#include "runtime/cpu.h"
#include "runtime/waiting.h"

namespace intelgemm {
namespace {

// Waking a core from deep sleep takes about 170 us, so workers stay awake for longer than sampling and
// printing a token take. UMWAIT costs little power, so with it they stay longer still.
constexpr int64_t kSpinNs = 2'000'000, kSpinBeforeRestNs = 100'000, kRestNs = 20'000'000;
// What one thread multiplies in the time that a region with two threads on one CPU takes.
constexpr int64_t kStuckProducts = 1'000'000'000;
// Helping only the next few keeps the lines that cross cores in proportion to the team.
constexpr int kNeighbours = 2;
// How long the caller waits before it looks for work in every share, and the lines that it can load
// meanwhile.
constexpr int64_t kPatienceNs = 1000, kPatienceLines = 256;

// For each CPU, the team that last woke a worker there. Any other team's worker then stops spinning on it.
std::atomic<const Team*>& latest_team_on(int cpu) {
  static std::atomic<const Team*> teams[kMaxThreads];
  return teams[cpu % kMaxThreads];
}

// A sleeper names the last ticket it saw, so that no ticket wakes it twice.
uint32_t asleep_since(Ticket ticket) { return uint32_t(ticket.serial()) << 1 | 1; }

}  // namespace

// libgomp's pool does not survive a fork, so a child uses threads of its own.
Team::Team(const TeamConfig& config, bool forked)
    : config_(config),
      size_(int(config.cpus.size())),
      openmp_(forked ? OpenMp() : config.openmp),
      spin_ns_(config.crowded ? 0 : kSpinNs),
      borrowed_(config),
      board_(size_),
      asleep_(size_t(size_)),
      seats_(size_t(size_)) {
  if (openmp_) return;
  const Affinity inherited;
  try {
    for (int seat = 0; seat < size_; ++seat) {
      // A child keeps to its own CPUs, which may be fewer than its parent's.
      const int cpu = config.cpus[size_t(seat)];
      const bool is_allowed = !forked || inherited.allows(cpu);
      workers_.emplace_back(std::vector<int>(is_allowed, cpu), [this, seat] { worker_loop(seat); });
      is_pinned_ = is_pinned_ && (workers_.back().is_pinned() || !is_allowed);
    }
  } catch (...) {
    dismiss();
    throw;
  }
}

Team::~Team() { dismiss(); }

void Team::dismiss() {
  notice_.dismissed.store(true);
  post_nothing(-1);
  for (auto& flag : asleep_) {
    if (flag.exchange(0)) wake(flag);
  }
  workers_.clear();
}

void Team::run(StageSource& stages) {
  int64_t products = 0;
  while (const Stage* stage = stages.next()) {
    const int seat = openmp_ ? 0 : caller_seat();
    if (seat >= 0 && stage->shares == 1) {  // no other thread needs to hear of it
      if (stage->then && (stage->last || stage->then->shares > 1)) suggest(*stage->then, false);
      Claim whole;
      stage->task->run(seat, whole);
    } else if (!openmp_) {
      lead(seat, *stage);
    } else if (borrowed_threads() == 1 ||
               (borrowed_.is_stuck() && (products += stage->products) < kStuckProducts)) {
      run_alone(*stage);
    } else {
      return run_borrowed(*stage, stages);
    }
  }
}

void Team::run_alone(const Stage& stage) {
  const Ticket ticket = post(0, stage);
  for (int share = 0; share < stage.shares; ++share) work_on(ticket, 0, share, false);
}

void Team::suggest(const Lookahead& next, bool wake_sleepers) {
  if (openmp_) return;
  post_nothing(caller_seat(), &next);
  if (wake_sleepers) wake_some();
}

Ticket Team::post(int seat, const Stage& stage) {
  INTELGEMM_ASSERT(stage.shares <= size_);
  const Ticket ticket(++serial_, stage.shares, stage.chunks, stage.last);
  next_.store(stage.then);
  notice_.task.store(stage.task, std::memory_order_relaxed);
  for (size_t i = 0; i < stage.description.size(); ++i)
    notice_.reads[i].store(stage.description[i], std::memory_order_relaxed);
  notice_.reads[stage.description.size()].store(stage.input, std::memory_order_relaxed);
  notice_.caller_seat.store(seat, std::memory_order_relaxed);
  // A caller with a seat finishes the stage alone if a worker falls asleep just now. One that only
  // waits needs the full fence between this store and its look at the sleepers.
  seat >= 0 ? notice_.ticket.store(ticket, std::memory_order_release) : notice_.ticket.store(ticket);
  return ticket;
}

// A stage with no work. It ends the dispatch, and replaces what the workers are loading.
void Team::post_nothing(int seat, const Lookahead* then) {
  Stage empty;
  empty.then = then;
  empty.last = true;
  post(seat, empty);
}

void Team::lead(int seat, const Stage& stage) {
  const Ticket ticket = post(seat, stage);
  wake_some();
  if (seat >= 0) {
    const int shares = ticket.shares(), own = std::min(first_share_from(seat, size_, shares), shares - 1);
    work_on(ticket, seat, own, false);
    help_neighbours(ticket, seat, own);
    join(ticket, seat, own, stage.then);
  }
  wait_until(spin_ns(), [&] { return board_.finished(ticket); });
}

// A caller that is out of work loads ahead as the others do, for as long as it would have waited.
void Team::join(Ticket ticket, int seat, int own, const Lookahead* then) {
  auto finished = [&] { return board_.finished(ticket); };
  auto load = [&](int64_t lines) {
    const bool has_share = then && owns_a_share(seat, size_, then->shares);
    return has_share ? then->load(first_share_from(seat, size_, then->shares), lines, false, finished)
                     : lines;
  };
  // Looking at every share disturbs them all, so it is kept for a stage that is slow to end.
  if (load(kPatienceLines) > 0) spin_until(kPatienceNs, finished);
  for (int step = 1; step < ticket.shares(); ++step) {
    if (step % 8 == 1 && finished()) return;
    work_on(ticket, seat, (own + step) % ticket.shares(), true);
  }
  if (!finished()) load(config_.lookahead_bytes / kLine);
}

bool Team::work_on(Ticket ticket, int seat, int share, bool from_back) {
  const Task* task = notice_.task.load(std::memory_order_relaxed);
  Claim claim(board_, ticket, share, from_back);
  if (claim.taken() == 0) return false;
  const int caller = notice_.caller_seat.load(std::memory_order_relaxed);
  if (!openmp_ && caller >= 0 && share == first_share_from(caller, size_, ticket.shares()))
    claim.mark_as_callers();
  task->run(seat, claim);
  board_.report(ticket, seat, claim.taken());
  return true;
}

void Team::help_neighbours(Ticket ticket, int seat, int own) {
  for (int step = 1, finished = 0; step < ticket.shares() && finished < kNeighbours; ++step) {
    finished += !work_on(ticket, seat, (own + step) % ticket.shares(), true);
  }
}

void Team::serve(Ticket ticket, int seat) {
  if (owns_a_share(seat, size_, ticket.shares())) {
    const int own = first_share_from(seat, size_, ticket.shares());
    for (const auto& lines : notice_.reads) lines.load(std::memory_order_relaxed).fetch();
    work_on(ticket, seat, own, false);
    help_neighbours(ticket, seat, own);
  }
  load_ahead(ticket, seat);
}

void Team::load_ahead(Ticket ticket, int seat) {
  Lookahead next;
  Span spans[Lookahead::kMaxSpans];
  if (!next_.load(seat, size_, next, spans)) return;
  // Either `stop_loading` sees this flag and waits, or we see its ticket and touch nothing.
  std::atomic<bool>& loading = seats_[size_t(seat)].loading;
  loading.store(true);
  auto superseded = [&] { return notice_.ticket.load().serial() != ticket.serial(); };
  const int own = first_share_from(seat, size_, next.shares), neighbour = (own + 1) % next.shares;
  const int64_t left = superseded() ? 0 : next.load(own, config_.lookahead_bytes / kLine, false, superseded);
  // The caller has little time to load its share, so the thread that will take over its end does.
  const int caller = notice_.caller_seat.load(std::memory_order_relaxed);
  if (!openmp_ && caller >= 0 && neighbour != own &&
      neighbour == first_share_from(caller, size_, next.shares)) {
    next.load(neighbour, left, true, superseded);
  }
  loading.store(false, std::memory_order_release);
}

void Team::stop_loading() {
  if (openmp_) return;
  post_nothing(-1);
  for (Seat& seat : seats_) wait_until(spin_ns_, [&] { return !seat.loading.load(); });
}

bool Team::spin_for_ticket(int seat, Ticket seen) const {
  if (spin_ns() == 0) return is_superseded(seen);
  const std::atomic<const Team*>& latest = latest_team_on(config_.cpus[size_t(seat)]);
  auto ready = [&] { return is_superseded(seen) || latest.load(std::memory_order_relaxed) != this; };
  if (!spin_until(has_umwait() ? kSpinBeforeRestNs : spin_ns_, ready) && has_umwait())
    spin_until(kRestNs, ready, [&] { rest_until_written(&notice_, ready); });
  return is_superseded(seen);
}

void Team::worker_loop(int seat) {
  bool is_displaced = false;
  std::atomic<uint32_t>& asleep = asleep_[size_t(seat)];
  for (Ticket seen;;) {
    auto caller_has_seat = [&] { return notice_.caller_seat.load(std::memory_order_relaxed) == seat; };
    if (caller_has_seat() || seen.serial() == 0 || !spin_for_ticket(seat, seen)) {
      asleep.store(asleep_since(seen));
      if (notice_.ticket.load().serial() == seen.serial() || caller_has_seat()) {
        sleep_while(asleep, asleep_since(seen));
      } else {
        asleep.store(0);
      }
      wake_some();
    }
    seen = notice_.ticket.load(std::memory_order_acquire);
    if (notice_.dismissed.load()) return;
    if (seen.serial() > 0 && is_pinned_ && is_displaced != (sched_getcpu() != config_.cpus[size_t(seat)]))
      displaced_ += (is_displaced = !is_displaced) ? 1 : -1;
    if (!caller_has_seat()) serve(seen, seat);
  }
}

// Each woken thread wakes two more, so the caller pays for two system calls and not for the team's.
void Team::wake_some() {
  const uint32_t up_to_date = asleep_since(notice_.ticket.load());
  const int caller = notice_.caller_seat.load(std::memory_order_relaxed);
  for (int seat = 0, woken = 0; seat < size_ && woken < 2; ++seat) {
    std::atomic<uint32_t>& flag = asleep_[size_t(seat)];
    const uint32_t state = flag.load();
    if (seat != caller && state != 0 && state != up_to_date && flag.exchange(0)) {
      latest_team_on(config_.cpus[size_t(seat)]).store(this, std::memory_order_relaxed);
      wake(flag);
      ++woken;
    }
  }
}

// The same stages inside one parallel region. Shares without a thread are taken over as late ones are.
void Team::run_borrowed(const Stage& first, StageSource& rest) {
  const uint64_t before = serial_, dispatch = before + 1;
  // Always the host's number: libgomp ends the threads that a smaller region leaves out.
  const int threads = borrowed_threads(), caller = borrowed_.take(dispatch, 0, threads).seat;
  std::exception_ptr failure;  // which must not unwind through the OpenMP runtime
  auto lead_all = [&] {
    try {
      for (const Stage* stage = &first; stage; stage = rest.next()) {
        lead(caller, *stage);
        if (stage->last && !stage->then) return;
        if (stage->last) break;
      }
    } catch (...) {
      failure = std::current_exception();
    }
    post_nothing(caller);  // which also stops the threads that are loading ahead
  };
  auto region = [&] {
    if (openmp_.thread_number() == 0) return lead_all();
    const BorrowedSeats::Place place = borrowed_.take(dispatch, openmp_.thread_number(), threads);
    for (Ticket seen(before, 0, 0, false); place.seat >= 0 && !seen.last();) {
      wait_until(place.shares_cpu ? 0 : spin_ns_, [&] { return is_superseded(seen); });
      seen = notice_.ticket.load(std::memory_order_acquire);
      serve(seen, place.seat);
    }
    borrowed_.move_if_needed(dispatch, place);
  };
  openmp_.parallel(threads, region);
  if (failure) std::rethrow_exception(failure);
}

}  // namespace intelgemm
