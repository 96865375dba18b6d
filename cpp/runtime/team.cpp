#include "runtime/team.h"

#include <sched.h>

#include "runtime/waiting.h"

namespace intelgemm {
namespace {

// Longer than the gaps inside a decode step, and ten times the cost of a wake-up.
constexpr int64_t kSpinNs = 500'000;
// Helping only the next few keeps the lines that cross cores in proportion to the team.
constexpr int kNeighbours = 2;
constexpr int64_t kPatienceNs = 1000, kPatienceLines = 256;  // about as long as each other

// A sleeper names the last ticket it saw, so that no ticket wakes it twice.
uint32_t asleep_since(Ticket ticket) { return uint32_t(ticket.serial()) << 1 | 1; }

}  // namespace

// libgomp's pool does not survive a fork, so a child uses threads of its own.
Team::Team(const TeamConfig& config, bool forked)
    : config_(config),
      size_(int(config.cpus.size())),
      openmp_(forked ? OpenMp() : config.openmp),
      spin_ns_(config.crowded ? 0 : kSpinNs),
      board_(size_),
      asleep_(size_t(size_)),
      seats_(size_t(size_)) {
  if (openmp_) return;
  try {
    for (int seat = 0; seat < size_; ++seat) {
      workers_.emplace_back(std::vector<int>{config.cpus[size_t(seat)]}, [this, seat] { reside(seat); });
    }
  } catch (...) {
    dismiss();
    throw;
  }
}

Team::~Team() { dismiss(); }

void Team::dismiss() {
  notice_.dismissed.store(true);
  post(-1, {}, true);
  for (auto& flag : asleep_) {
    if (flag.exchange(0)) wake(flag);
  }
  workers_.clear();
}

int Team::caller_seat() const {
  const size_t cpu = size_t(sched_getcpu());
  return cpu < config_.seat_of_cpu.size() ? config_.seat_of_cpu[cpu] : -1;
}

void Team::run(const Stage* stages, int count) {
  const int seat = openmp_ ? 0 : caller_seat();
  if (seat >= 0 &&
      std::all_of(stages, stages + count, [](const Stage& stage) { return stage.shares == 1; })) {
    if (stages[count - 1].then) suggest(*stages[count - 1].then, false);
    for (int i = 0; i < count; ++i) {
      Claim whole;
      stages[i].task->run(seat, whole);
    }
  } else if (openmp_) {
    run_borrowed(stages, count);
  } else {
    lead(seat, stages, count);
  }
}

void Team::suggest(const Lookahead& next, bool wake_sleepers) {
  if (openmp_) return;
  post(caller_seat(), {nullptr, 0, 0, &next}, true);
  if (wake_sleepers) wake_some();
}

Ticket Team::post(int seat, const Stage& stage, bool last) {
  const Ticket ticket(++serial_, stage.shares, stage.chunks, last);
  next_.store(stage.then);
  notice_.task.store(stage.task, std::memory_order_relaxed);
  for (int i = 0; i < Stage::kMaxReads; ++i)
    notice_.reads[i].store(stage.reads[i], std::memory_order_relaxed);
  notice_.leader_seat.store(seat, std::memory_order_relaxed);
  // A leader with a seat finishes the stage alone if a worker falls asleep just now. One that only
  // waits needs the full fence between this store and its look at the sleepers.
  seat >= 0 ? notice_.ticket.store(ticket, std::memory_order_release) : notice_.ticket.store(ticket);
  return ticket;
}

void Team::lead(int seat, const Stage* stages, int count) {
  for (int i = 0; i < count; ++i) {
    const Ticket ticket = post(seat, stages[i], i + 1 == count);
    wake_some();
    if (seat >= 0) {
      const int shares = ticket.shares(), own = std::min(first_share_from(seat, size_, shares), shares - 1);
      work_on(ticket, seat, own, false);
      help_neighbours(ticket, seat, own);
      join(ticket, seat, own, stages[i].then);
    }
    wait_until(spin_ns_, [&] { return board_.finished(ticket); });
  }
}

// A leader that is out of work loads ahead as the others do, for as long as it would have waited.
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
  const int leader = notice_.leader_seat.load(std::memory_order_relaxed);
  if (!openmp_ && leader >= 0 && share == first_share_from(leader, size_, ticket.shares()))
    claim.mark_as_leaders();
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
  if (!next_.load(next) || !owns_a_share(seat, size_, next.shares)) return;
  // Either `stop_loading` sees this flag and waits, or we see its ticket and touch nothing.
  std::atomic<bool>& loading = seats_[size_t(seat)].loading;
  loading.store(true);
  auto superseded = [&] { return notice_.ticket.load().serial() != ticket.serial(); };
  const int own = first_share_from(seat, size_, next.shares), neighbour = (own + 1) % next.shares;
  const int64_t left = superseded() ? 0 : next.load(own, config_.lookahead_bytes / kLine, false, superseded);
  // The leader has little time to load its share, so the thread that will take over its end does.
  const int leader = notice_.leader_seat.load(std::memory_order_relaxed);
  if (leader >= 0 && neighbour != own && neighbour == first_share_from(leader, size_, next.shares)) {
    next.load(neighbour, left, true, superseded);
  }
  loading.store(false, std::memory_order_release);
}

void Team::stop_loading() {
  if (openmp_) return;
  post(-1, {}, true);
  for (Seat& seat : seats_) wait_until(spin_ns_, [&] { return !seat.loading.load(); });
}

void Team::reside(int seat) {
  std::atomic<uint32_t>& asleep = asleep_[size_t(seat)];
  for (Ticket seen;;) {
    auto is_leaders = [&] { return notice_.leader_seat.load(std::memory_order_relaxed) == seat; };
    if (is_leaders() || seen.serial() == 0 || !spin_until(spin_ns_, [&] { return is_superseded(seen); })) {
      asleep.store(asleep_since(seen));
      if (notice_.ticket.load().serial() == seen.serial() || is_leaders()) {
        sleep_while(asleep, asleep_since(seen));
      } else {
        asleep.store(0);
      }
      wake_some();
    }
    seen = notice_.ticket.load(std::memory_order_acquire);
    if (notice_.dismissed.load()) return;
    if (!is_leaders()) serve(seen, seat);
  }
}

// Each woken thread wakes two more, so the leader pays for two system calls and not for the team's.
void Team::wake_some() {
  const uint32_t up_to_date = asleep_since(notice_.ticket.load());
  const int leader = notice_.leader_seat.load(std::memory_order_relaxed);
  for (int seat = 0, woken = 0; seat < size_ && woken < 2; ++seat) {
    std::atomic<uint32_t>& flag = asleep_[size_t(seat)];
    const uint32_t state = flag.load();
    if (seat != leader && state != 0 && state != up_to_date && flag.exchange(0)) wake(flag), ++woken;
  }
}

// The same stages inside one parallel region. Shares without a thread are taken over as late ones are.
void Team::run_borrowed(const Stage* stages, int count) {
  const uint64_t before = serial_;
  auto region = [&] {
    const int seat = take_borrowed_seat(before + 1);
    if (openmp_.thread_number() == 0) return lead(seat, stages, count);
    for (Ticket seen(before, 0, 0, false); !seen.last();) {
      wait_until(spin_ns_, [&] { return is_superseded(seen); });
      seen = notice_.ticket.load(std::memory_order_acquire);
      serve(seen, seat);
    }
  };
  // Always the same number: libgomp ends the threads that a smaller region leaves out.
  openmp_.parallel(size_, region);
}

// A borrowed thread may be anywhere, so it takes a seat on the node where it finds itself.
int Team::take_borrowed_seat(uint64_t call) {
  if (config_.group_ends.size() == 1) return openmp_.thread_number();
  const size_t cpu = size_t(sched_getcpu());
  const int group = cpu < config_.group_of_cpu.size() ? std::max(config_.group_of_cpu[cpu], 0) : 0;
  const int begin = group ? config_.group_ends[size_t(group) - 1] : 0,
            seats = config_.group_ends[size_t(group)] - begin;
  const int nearest = std::max(caller_seat() - begin, 0);
  for (int step = 0;; ++step) {
    const int seat = step < seats ? begin + (nearest + step) % seats : (begin + step) % size_;
    if (seats_[size_t(seat)].borrowed_for.exchange(call, std::memory_order_relaxed) != call) return seat;
  }
}

}  // namespace intelgemm
