#include "runtime/team.h"

#include <exception>

#include "runtime/cpu.h"

namespace intelgemm {
namespace {

// Waking a core from deep sleep takes about 170 us, so workers stay awake for longer than sampling and
// printing a token take. UMWAIT costs little power, so with it they stay longer still.
constexpr int64_t kSpinNs = 2'000'000, kSpinBeforeRestNs = 100'000, kRestNs = 20'000'000;
// What one thread multiplies in the time that a region with two threads on one CPU takes.
constexpr int64_t kStuckProducts = 1'000'000'000;
// Helping only the next few keeps the lines that cross cores in proportion to the team.
constexpr int kNeighbours = 2;
// How long the caller waits before it looks for work in every share.
constexpr int64_t kPatienceNs = 20'000;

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
      can_rest_(!openmp_ && !umwait_refusal()),
      borrowed_(config),
      board_(size_),
      asleep_(size_t(size_)) {
  for (int i = 0; i < size_; ++i) seats_.push_back(std::make_unique<Worker>(upcoming_, i, config));
  if (openmp_) return;
  const Affinity inherited;
  try {
    for (int seat = 0; seat < size_; ++seat) {
      // A child keeps to its own CPUs, which may be fewer than its parent's.
      const int cpu = config.cpus[seat];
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
  for (auto& flag : asleep_)
    if (flag.exchange(0)) wake(flag);
  workers_.clear();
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
  int64_t products = 0;
  while (const Stage* stage = stages.next()) {
    const int seat = openmp_ ? 0 : caller_seat();
    if (seat >= 0 && stage->shares == 1) {
      run_unshared(seat, *stage);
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

// No other thread needs to hear of it, unless there is something for them to load.
void Team::run_unshared(int seat, const Stage& stage) {
  if (stage.has_weights) upcoming_.pop();
  const Lookahead* const next = upcoming_.front();
  if (!openmp_ && next && (stage.last || next->shares > 1)) {
    upcoming_.publish(1);
    Stage empty;
    empty.rehearsed = stage.rehearsed;
    empty.last = stage.last;
    post(seat, empty);
  }
  Claim whole(Ticket(++serial_, 1, 1, stage.last), callers_loader(seat));
  stage.task->run(seat, whole);
}

void Team::run_alone(const Stage& stage) {
  begin_weights(stage);
  const Ticket ticket = post(0, stage);
  for (int share = 0; share < stage.shares; ++share) work_on(ticket, 0, callers_loader(0), share, false);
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
    if (stage.waits) upcoming_.publish(1);
    upcoming_.pop();
  }
  upcoming_.publish(1);
}

Ticket Team::post(int seat, const Stage& stage) {
  INTELGEMM_ASSERT(stage.shares <= size_);
  const Ticket ticket(++serial_, stage.shares, stage.chunks, stage.last);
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

// A stage with no work. It ends the dispatch, and tells the workers what is upcoming now.
void Team::post_nothing(int seat) {
  Stage empty;
  empty.last = true;
  post(seat, empty);
}

Loader& Team::callers_loader(int seat) {
  if (seat != loaders_seat_) callers_loader_.emplace(upcoming_, seat, size_, config_.lookahead_bytes);
  loaders_seat_ = seat;
  return *callers_loader_;
}

void Team::lead(int seat, const Stage& stage) {
  begin_weights(stage);
  const Ticket ticket = post(seat, stage);
  wake_some();
  upcoming_.publish();
  if (seat >= 0) {
    const int shares = ticket.shares(), own = std::min(first_share_from(seat, size_, shares), shares - 1);
    work_from(ticket, seat, callers_loader(seat), own);
    if (stage.rehearsed && !board_.finished(ticket)) stage.rehearsed->rehearse(seat);
    join(ticket, seat, own);
  }
  wait_until(spin_ns(), [&] { return board_.finished(ticket); });
}

// A caller that is out of work loads ahead as the others do, for as long as it would have waited.
void Team::join(Ticket ticket, int seat, int own) {
  auto finished = [&] { return board_.finished(ticket); };
  if (finished()) return;
  Loader& loader = callers_loader(seat);
  loader.aim(ticket.serial() + 1, upcoming_.first(), spin_ns());
  // Looking at every share disturbs them all, so it is kept for a stage that is slow to end.
  if (ticket.shares() > kNeighbours + 1 || config_.node_ends.size() > 1) {
    const int64_t deadline = now_ns() + (spin_ns() > 0 ? kPatienceNs : 0);
    loader.wait([&] { return finished() || now_ns() >= deadline; });
    for (int step = 1; step < ticket.shares(); ++step) {
      if (step % 8 == 1 && finished()) return;
      work_on(ticket, seat, loader, (own + step) % ticket.shares(), true);
    }
    loader.aim(ticket.serial() + 1, upcoming_.first(), spin_ns());
  }
  loader.wait(finished);
}

bool Team::work_on(Ticket ticket, int seat, Loader& loader, int share, bool from_back) {
  const Task* task = notice_.task.load(kRelaxed);
  const int caller = notice_.caller_seat.load(kRelaxed);
  const uint64_t first = notice_.first_weights.load(kRelaxed) - notice_.has_weights.load(kRelaxed);
  Claim claim(board_, ticket, loader, share, from_back);
  if (claim.taken() == 0) return false;
  if (!openmp_ && caller >= 0 && share == first_share_from(caller, size_, ticket.shares()))
    claim.mark_as_callers();
  loader.aim(ticket.serial(), first, spin_ns());
  task->run(seat, claim);
  board_.report(ticket, seat, claim.taken());
  return true;
}

// Its own share, and then what its neighbours on its node have not begun. With borrowed threads, a node may
// have none, so those help on any node.
void Team::work_from(Ticket ticket, int seat, Loader& loader, int own) {
  work_on(ticket, seat, loader, own, false);
  const auto [first_seat, end_seat] = openmp_ ? std::pair(0, size_) : seats_[seat]->node_seats;
  const int first = first_share_from(first_seat, size_, ticket.shares());
  const int count = first_share_from(end_seat, size_, ticket.shares()) - first;
  for (int step = 1, finished = 0; step < count && finished < kNeighbours; ++step)
    finished += !work_on(ticket, seat, loader, first + (own - first + count + step) % count, true);
}

void Team::serve(Ticket ticket, int seat) {
  if (owns_a_share(seat, size_, ticket.shares())) {
    for (const auto& lines : notice_.reads) lines.load(kRelaxed).fetch();
    work_from(ticket, seat, seats_[seat]->loader, first_share_from(seat, size_, ticket.shares()));
  }
  load_ahead(ticket, seat);
}

// Either the caller sees an errand and waits for its end, or the worker sees that there is nothing to touch.
void Team::load_ahead(Ticket ticket, int seat) {
  Worker& worker = *seats_[seat];
  auto superseded = [&] { return notice_.ticket.load().serial() != ticket.serial(); };
  if (!ticket.last() && notice_.rehearsed.load(kRelaxed)) {
    worker.errand.store(Errand::rehearsing);
    if (const Task* task = notice_.rehearsed.load(); task && !superseded()) task->rehearse(seat);
  }
  worker.errand.store(Errand::loading);
  const int caller = notice_.caller_seat.load(kRelaxed);
  // What a task expected is for the next stage of its own dispatch.
  const uint64_t next_stage = ticket.last() ? ~uint64_t{0} : ticket.serial() + 1;
  worker.loader.aim(next_stage, notice_.first_weights.load(kRelaxed), 0);
  if (!superseded() && worker.loader.load(superseded) && ticket.last() && !openmp_ && caller >= 0)
    worker.loader.load_for_caller(caller, superseded);
  worker.errand.store(Errand::none, std::memory_order_release);
}

void Team::end_rehearsals() {
  if (!std::exchange(has_rehearsals_, false)) return;
  notice_.rehearsed.store(nullptr);
  for (auto& it : seats_) wait_until(spin_ns(), [&] { return it->errand.load() != Errand::rehearsing; });
}

void Team::stop_loading() {
  upcoming_.start(nullptr);
  if (openmp_) return;
  post_nothing(-1);
  for (auto& it : seats_) wait_until(spin_ns_, [&] { return it->errand.load() == Errand::none; });
}

bool Team::spin_for_ticket(int seat, Ticket seen) const {
  if (spin_ns() == 0) return is_superseded(seen);
  const std::atomic<const Team*>& latest = latest_team_on(config_.cpus[seat]);
  auto ready = [&] { return is_superseded(seen) || latest.load(kRelaxed) != this; };
  if (!spin_until(can_rest_ ? kSpinBeforeRestNs : spin_ns_, ready) && can_rest_)
    spin_until(kRestNs, ready, [&] { rest_until_written(&notice_, ready); });
  return is_superseded(seen);
}

void Team::worker_loop(int seat) {
  bool is_displaced = false;
  std::atomic<uint32_t>& asleep = asleep_[seat];
  for (Ticket seen;;) {
    auto caller_has_seat = [&] { return notice_.caller_seat.load(kRelaxed) == seat; };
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
    if (seen.serial() > 0 && is_pinned_ && is_displaced != (sched_getcpu() != config_.cpus[seat]))
      displaced_ += (is_displaced = !is_displaced) ? 1 : -1;
    if (!caller_has_seat()) serve(seen, seat);
  }
}

// Each woken thread wakes two more, so the caller pays for two system calls and not for the team's.
void Team::wake_some() {
  const uint32_t up_to_date = asleep_since(notice_.ticket.load());
  const int caller = notice_.caller_seat.load(kRelaxed);
  for (int seat = 0, woken = 0; seat < size_ && woken < 2; ++seat) {
    std::atomic<uint32_t>& flag = asleep_[seat];
    const uint32_t state = flag.load();
    if (seat != caller && state != 0 && state != up_to_date && flag.exchange(0)) {
      latest_team_on(config_.cpus[seat]).store(this, kRelaxed);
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
  // The runtime has a pool for each caller, and ends the process if it cannot start a thread for it.
  thread_local int known_to_start = 1;
  if (threads > known_to_start) {
    try_threads(threads - 1);
    known_to_start = threads;
  }
  std::exception_ptr failure;  // which must not unwind through the OpenMP runtime
  auto lead_all = [&] {
    try {
      for (const Stage* stage = &first; stage; stage = rest.next()) {
        lead(caller, *stage);
        if (stage->last && upcoming_.is_empty()) return;
        if (stage->last) break;
      }
    } catch (...) {
      failure = std::current_exception();
    }
    upcoming_.start(nullptr);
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
