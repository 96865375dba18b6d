#include "runtime/team.h"

#include <sched.h>

#include <algorithm>

#include "base/assert.h"
#include "runtime/cpu.h"
#include "runtime/waiting.h"

namespace intelgemm {
namespace {

// Waking a core from deep sleep takes about 170 us, so workers stay awake for longer than sampling and
// printing a token take. UMWAIT costs little power, so with it they stay longer still.
constexpr int64_t kSpinNs = 2'000'000;
constexpr int64_t kSpinBeforeRestNs = 100'000;
constexpr int64_t kRestNs = 20'000'000;
// What one thread multiplies in the time that a region with two threads on one CPU takes.
constexpr int64_t kStuckProducts = 1'000'000'000;
// Helping only the next few keeps the lines that cross cores in proportion to the team.
constexpr int kNeighbours = 2;
// How long the caller waits before it looks for work in every share.
constexpr int64_t kPatienceNs = 20'000;
// Between two looks at the reports, it looks at this many shares.
constexpr int kSharesPerLook = 8;
// Each woken thread wakes this many more, so the caller pays for a few system calls and not for the team's.
constexpr int kWakesPerThread = 2;
// A serial number that no stage has.
constexpr uint64_t kNoStage = ~uint64_t{0};

// For each CPU, the team that last woke a worker there. Any other team's worker then stops spinning on it.
std::atomic<const Team*>& latest_team_on(int cpu) {
  static std::atomic<const Team*> teams[kMaxThreads];
  return teams[cpu % kMaxThreads];
}

// A sleeper names the last ticket it saw, so that no ticket wakes it twice.
uint32_t asleep_since(Ticket ticket) { return uint32_t(ticket.serial()) << 1 | 1; }

// An OpenMP runtime has a pool for each caller, and ends the process if it cannot start a thread for it.
// This throws instead.
void check_that_threads_start(int threads) {
  thread_local int known_to_start = 1;
  if (threads <= known_to_start) return;
  try_threads(threads - 1);
  known_to_start = threads;
}

}  // namespace

// libgomp's pool does not survive a fork, so a child uses threads of its own.
Team::Team(const TeamConfig& config, bool forked)
    : config_(config),
      size_(int(config.cpus.size())),
      openmp_(forked ? OpenMp() : config.openmp),
      spin_ns_(config.crowded ? 0 : kSpinNs),
      can_rest_(!openmp_ && !umwait_refusal()),
      borrowed_(config),
      board_(size_),
      asleep_(size_t(size_)) {
  for (int seat = 0; seat < size_; ++seat)
    workers_.push_back(std::make_unique<Worker>(upcoming_, seat, config));
  if (openmp_) return;
  const Affinity inherited;
  try {
    for (int seat = 0; seat < size_; ++seat) {
      // A child keeps to its own CPUs, which may be fewer than its parent's.
      const int cpu = config.cpus[seat];
      const bool is_allowed = !forked || inherited.allows(cpu);
      const std::vector<int> cpus = is_allowed ? std::vector<int>{cpu} : std::vector<int>();
      threads_.emplace_back(cpus, [this, seat] { worker_loop(seat); });
      if (is_allowed && !threads_.back().is_pinned()) is_pinned_ = false;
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
  for (std::atomic<uint32_t>& asleep : asleep_) {
    if (asleep.exchange(0)) wake(asleep);
  }
  threads_.clear();
}

void Team::run(StageSource& stages) {
  if (const Lookahead* weights = stages.weights()) {
    upcoming_.start(weights);
  } else {
    upcoming_.detach();  // a short dispatch between two tokens does not stop the loading
  }
  try {
    run_stages(stages);
  } catch (...) {
    end_rehearsals();
    throw;
  }
  end_rehearsals();
}

void Team::run_stages(StageSource& stages) {
  int64_t products_while_stuck = 0;
  while (const Stage* stage = stages.next()) {
    const int seat = openmp_ ? 0 : caller_seat();
    if (seat >= 0 && stage->shares == 1) {
      run_unshared(seat, *stage);
    } else if (!openmp_) {
      lead(seat, *stage);
    } else if (borrowed_threads() == 1) {
      run_alone(*stage);
    } else if (borrowed_.is_stuck() && products_while_stuck + stage->products < kStuckProducts) {
      products_while_stuck += stage->products;
      run_alone(*stage);
    } else {
      return run_borrowed(*stage, stages);
    }
  }
}

// Runs a stage of one share on the caller. No other thread needs to hear of it, unless there is something
// for them to load.
void Team::run_unshared(int seat, const Stage& stage) {
  if (stage.has_weights) upcoming_.pop();
  const Lookahead* const next = upcoming_.front();
  if (!openmp_ && next && (stage.last || next->shares > 1)) {
    upcoming_.publish(1);
    post(seat, {.rehearsed = stage.rehearsed, .last = stage.last});
  }
  ++serial_;
  Claim whole(Ticket(serial_, /*shares=*/1, /*chunks=*/1, stage.last), callers_loader(seat));
  stage.task->run(seat, whole);
}

// Runs all the shares on the caller, without a parallel region.
void Team::run_alone(const Stage& stage) {
  begin_weights(stage);
  const Ticket ticket = post(0, stage);
  for (int share = 0; share < stage.shares; ++share)
    work_on(ticket, 0, callers_loader(0), share, /*from_back=*/false);
}

void Team::suggest(const Lookahead& next) {
  if (openmp_) return;
  upcoming_.start(&next);
  upcoming_.publish();
  post_nothing(caller_seat());
  wake_some();
}

// Publishes what threads need at once. The rest can wait until they are at work.
void Team::begin_weights(const Stage& stage) {
  if (stage.has_weights) {
    if (stage.waits) upcoming_.publish(1);  // its own weights, for the threads that wait within it
    upcoming_.pop();
  }
  upcoming_.publish(1);  // the next stage's
}

// Tells the workers of a stage.
Ticket Team::post(int seat, const Stage& stage) {
  INTELGEMM_ASSERT(stage.shares <= size_);
  ++serial_;
  const Ticket ticket(serial_, stage.shares, stage.chunks, stage.last);
  if (stage.rehearsed || has_rehearsals_) {
    notice_.rehearsed.store(stage.rehearsed, std::memory_order_release);
    has_rehearsals_ = true;
  }
  notice_.task.store(stage.task, kRelaxed);
  for (size_t i = 0; i < std::size(stage.description); ++i)
    notice_.reads[i].store(stage.description[i], kRelaxed);
  notice_.reads[stage.description.size()].store(stage.input, kRelaxed);
  notice_.first_weights.store(upcoming_.first(), kRelaxed);
  notice_.has_weights.store(stage.has_weights, kRelaxed);
  notice_.caller_seat.store(seat, kRelaxed);
  // A caller with a seat finishes the stage alone if a worker falls asleep just now. One that only
  // waits needs the full fence between this store and its look at the sleepers.
  if (seat >= 0)
    notice_.ticket.store(ticket, std::memory_order_release);
  else
    notice_.ticket.store(ticket);
  return ticket;
}

// Posts a stage with no work. It ends the dispatch, and tells the workers what is upcoming now.
void Team::post_nothing(int seat) { post(seat, {.last = true}); }

Loader& Team::callers_loader(int seat) {
  if (seat != loaders_seat_) callers_loader_.emplace(upcoming_, seat, size_, config_.lookahead_bytes);
  loaders_seat_ = seat;
  return *callers_loader_;
}

// Posts a stage, works on it if the caller has a seat, and waits for its end.
void Team::lead(int seat, const Stage& stage) {
  begin_weights(stage);
  const Ticket ticket = post(seat, stage);
  wake_some();
  upcoming_.publish();
  if (seat >= 0) {
    const int share = std::min(first_share_from(seat, size_, ticket.shares()), ticket.shares() - 1);
    work_from(ticket, seat, callers_loader(seat), share);
    if (stage.rehearsed && !board_.finished(ticket)) stage.rehearsed->rehearse(seat);
    help_until_finished(ticket, seat, share);
  }
  wait_until(spin_ns(), [&] { return board_.finished(ticket); });
}

// A caller that is out of work loads ahead as the others do, for as long as it would have waited. If the
// stage is slow to end, it takes over any chunks that are left.
void Team::help_until_finished(Ticket ticket, int seat, int first_share) {
  auto finished = [&] { return board_.finished(ticket); };
  if (finished()) return;
  Loader& loader = callers_loader(seat);
  loader.aim(ticket.serial() + 1, upcoming_.first(), spin_ns());
  // Looking at every share disturbs them all, so it is kept for a stage that is slow to end.
  if (ticket.shares() > kNeighbours + 1 || config_.node_ends.size() > 1) {
    const int64_t deadline = now_ns() + (spin_ns() > 0 ? kPatienceNs : 0);
    loader.wait([&] { return finished() || now_ns() >= deadline; });
    for (int step = 1; step < ticket.shares(); ++step) {
      if (step % kSharesPerLook == 1 && finished()) return;
      work_on(ticket, seat, loader, (first_share + step) % ticket.shares(), /*from_back=*/true);
    }
    loader.aim(ticket.serial() + 1, upcoming_.first(), spin_ns());
  }
  loader.wait(finished);
}

// Does the chunks of a share that nobody has claimed. Returns false if there were none.
bool Team::work_on(Ticket ticket, int seat, Loader& loader, int share, bool from_back) {
  // These may be a later stage's already. Then this one has ended, and the claim fails.
  const Task* task = notice_.task.load(kRelaxed);
  const int caller = notice_.caller_seat.load(kRelaxed);
  // A thread that waits within the stage loads the stage's own weights first.
  const uint64_t first_weights = notice_.first_weights.load(kRelaxed) - notice_.has_weights.load(kRelaxed);
  Claim claim(board_, ticket, loader, share, from_back);
  if (claim.taken() == 0) return false;
  if (!openmp_ && caller >= 0 && share == first_share_from(caller, size_, ticket.shares()))
    claim.mark_as_callers();
  loader.aim(ticket.serial(), first_weights, spin_ns());
  task->run(seat, claim);
  board_.report(ticket, seat, claim.taken());
  return true;
}

// Does a thread's share, and then what its neighbours on its node have not begun. With borrowed threads, a
// node may have none, so those help on any node.
void Team::work_from(Ticket ticket, int seat, Loader& loader, int share) {
  work_on(ticket, seat, loader, share, /*from_back=*/false);
  const auto [first_seat, end_seat] = openmp_ ? std::pair(0, size_) : workers_[seat]->node_seats;
  const int first = first_share_from(first_seat, size_, ticket.shares());
  const int count = first_share_from(end_seat, size_, ticket.shares()) - first;
  int found_empty = 0;
  for (int step = 1; step < count && found_empty < kNeighbours; ++step) {
    const int neighbour = first + (share - first + count + step) % count;
    if (!work_on(ticket, seat, loader, neighbour, /*from_back=*/true)) ++found_empty;
  }
}

// Does a worker's part of a stage, and then loads ahead until the next one.
void Team::serve(Ticket ticket, int seat) {
  if (owns_a_share(seat, size_, ticket.shares())) {
    for (const auto& lines : notice_.reads) lines.load(kRelaxed).fetch();
    work_from(ticket, seat, workers_[seat]->loader, first_share_from(seat, size_, ticket.shares()));
  }
  load_ahead(ticket, seat);
}

// Rehearses the next stage and loads weights, until a new ticket comes.
// Either the caller sees an errand and waits for its end, or the worker sees that there is nothing to touch.
void Team::load_ahead(Ticket ticket, int seat) {
  Worker& worker = *workers_[seat];
  auto superseded = [&] { return notice_.ticket.load().serial() != ticket.serial(); };
  if (!ticket.last() && notice_.rehearsed.load(kRelaxed)) {
    worker.errand.store(Errand::rehearsing);
    const Task* const task = notice_.rehearsed.load();
    if (task && !superseded()) task->rehearse(seat);
  }
  worker.errand.store(Errand::loading);
  const int caller = notice_.caller_seat.load(kRelaxed);
  // What a task expected is for the next stage of its own dispatch.
  const uint64_t next_stage = ticket.last() ? kNoStage : ticket.serial() + 1;
  worker.loader.aim(next_stage, notice_.first_weights.load(kRelaxed), /*spin_ns=*/0);
  if (!superseded()) {
    const bool has_loaded_all = worker.loader.load(superseded);
    if (has_loaded_all && ticket.last() && !openmp_ && caller >= 0)
      worker.loader.load_for_caller(caller, superseded);
  }
  worker.errand.store(Errand::none, std::memory_order_release);
}

// Returns once no worker can touch a task of this dispatch.
void Team::end_rehearsals() {
  if (!has_rehearsals_) return;
  has_rehearsals_ = false;
  notice_.rehearsed.store(nullptr);
  for (const auto& worker : workers_)
    wait_until(spin_ns(), [&] { return worker->errand.load() != Errand::rehearsing; });
}

void Team::stop_loading() {
  upcoming_.start(nullptr);
  if (openmp_) return;
  post_nothing(-1);
  for (const auto& worker : workers_)
    wait_until(spin_ns_, [&] { return worker->errand.load() == Errand::none; });
}

// Returns whether a new ticket came before the worker should sleep.
bool Team::spin_for_ticket(int seat, Ticket seen) const {
  if (spin_ns() == 0) return is_superseded(seen);
  const std::atomic<const Team*>& latest = latest_team_on(config_.cpus[seat]);
  auto ready = [&] { return is_superseded(seen) || latest.load(kRelaxed) != this; };
  const bool is_ready = spin_until(can_rest_ ? kSpinBeforeRestNs : spin_ns_, ready);
  if (!is_ready && can_rest_) spin_until(kRestNs, ready, [&] { rest_until_written(&notice_, ready); });
  return is_superseded(seen);
}

// Spins if a ticket may come soon, and otherwise sleeps.
inline void Team::wait_for_ticket(int seat, Ticket seen, std::atomic<uint32_t>& asleep) {
  const bool should_spin = !caller_has(seat) && seen.serial() > 0;
  if (should_spin && spin_for_ticket(seat, seen)) return;
  asleep.store(asleep_since(seen));
  if (notice_.ticket.load().serial() == seen.serial() || caller_has(seat)) {
    sleep_while(asleep, asleep_since(seen));
  } else {
    asleep.store(0);
  }
  wake_some();
}

void Team::worker_loop(int seat) {
  std::atomic<uint32_t>& asleep = asleep_[seat];
  bool was_displaced = false;
  Ticket seen;
  while (true) {
    wait_for_ticket(seat, seen, asleep);
    seen = notice_.ticket.load(std::memory_order_acquire);
    if (notice_.dismissed.load()) return;
    if (seen.serial() > 0 && is_pinned_) {
      const bool is_displaced = sched_getcpu() != config_.cpus[seat];
      if (is_displaced != was_displaced) displaced_ += is_displaced ? 1 : -1;
      was_displaced = is_displaced;
    }
    if (!caller_has(seat)) serve(seen, seat);
  }
}

// Wakes the first few workers that have not seen the latest ticket. Each of those calls this in its turn.
void Team::wake_some() {
  const uint32_t up_to_date = asleep_since(notice_.ticket.load());
  const int caller = notice_.caller_seat.load(kRelaxed);
  int woken = 0;
  for (int seat = 0; seat < size_ && woken < kWakesPerThread; ++seat) {
    std::atomic<uint32_t>& asleep = asleep_[seat];
    const uint32_t state = asleep.load();
    if (seat == caller || state == 0 || state == up_to_date) continue;
    if (asleep.exchange(0) == 0) continue;  // another thread was quicker
    latest_team_on(config_.cpus[seat]).store(this, kRelaxed);
    wake(asleep);
    ++woken;
  }
}

// Runs the stages inside one parallel region. Shares without a thread are taken over as late ones are.
void Team::run_borrowed(const Stage& first, StageSource& rest) {
  const uint64_t dispatch = serial_ + 1;  // the serial number of its first stage
  // Always the host's number: libgomp ends the threads that a smaller region leaves out.
  const int threads = borrowed_threads();
  const int seat = borrowed_.take(dispatch, /*thread=*/0, threads).seat;
  check_that_threads_start(threads);
  std::exception_ptr failure;
  auto region = [&] {
    if (openmp_.thread_number() == 0) {
      failure = lead_borrowed(seat, first, rest);
    } else {
      serve_borrowed(dispatch, threads);
    }
  };
  openmp_.parallel(threads, region);
  if (failure) std::rethrow_exception(failure);
}

// Leads each stage, and returns what was thrown, which must not unwind through the OpenMP runtime.
std::exception_ptr Team::lead_borrowed(int seat, const Stage& first, StageSource& rest) {
  std::exception_ptr failure;
  try {
    for (const Stage* stage = &first; stage; stage = rest.next()) {
      lead(seat, *stage);
      if (stage->last && upcoming_.is_empty()) return nullptr;
      if (stage->last) break;
    }
  } catch (...) {
    failure = std::current_exception();
  }
  upcoming_.start(nullptr);
  post_nothing(seat);  // which also stops the threads that are loading ahead
  return failure;
}

// Takes a seat, and serves there until the dispatch's last stage.
void Team::serve_borrowed(uint64_t dispatch, int threads) {
  const BorrowedSeats::Place place = borrowed_.take(dispatch, openmp_.thread_number(), threads);
  Ticket seen(dispatch - 1, /*shares=*/0, /*chunks=*/0, /*last=*/false);
  // A stage of one share takes a serial number and posts nothing, so the notice may still be older than that.
  auto has_later_ticket = [&] { return notice_.ticket.load(kRelaxed).serial() > seen.serial(); };
  while (place.seat >= 0 && !seen.last()) {
    wait_until(place.shares_cpu ? 0 : spin_ns_, has_later_ticket);
    seen = notice_.ticket.load(std::memory_order_acquire);
    serve(seen, place.seat);
  }
  borrowed_.move_if_needed(dispatch, place);
}

}  // namespace intelgemm
