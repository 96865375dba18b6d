#include "runtime/thread.h"

#include <signal.h>

#include <deque>
#include <mutex>
#include <system_error>

namespace intelgemm {

PinnedThread::PinnedThread(const std::vector<int>& cpus, std::function<void()> body)
    : body_(std::move(body)) {
  // The process's signals are for the host's threads; only a thread's own faults stay open.
  sigset_t blocked, before;
  sigfillset(&blocked);
  for (int fault : {SIGSEGV, SIGBUS, SIGILL, SIGFPE}) sigdelset(&blocked, fault);
  pthread_sigmask(SIG_SETMASK, &blocked, &before);
  auto start = [](void* self) -> void* {
    static_cast<PinnedThread*>(self)->body_();
    return nullptr;
  };
  auto create = [&](bool pinned) {
    cpu_set_t masks[8] = {};
    for (int cpu : cpus) CPU_SET_S(size_t(cpu), sizeof masks, masks);
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, 1 << 20);
    if ((is_pinned_ = pinned)) pthread_attr_setaffinity_np(&attributes, sizeof masks, masks);
    const int result = pthread_create(&handle_, &attributes, start, this);
    pthread_attr_destroy(&attributes);
    return result;
  };
  int error = create(!cpus.empty());
  if (error != 0 && error != EAGAIN) error = create(false);
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  if (error != 0) throw std::system_error(error, std::generic_category(), "cannot start a thread");
  pthread_setname_np(handle_, "intelgemm");
}

Affinity::Affinity() { sched_getaffinity(0, sizeof masks_, masks_); }

void Affinity::move_to(int cpu) const {
  cpu_set_t one[8] = {};
  CPU_SET_S(size_t(cpu), sizeof one, one);
  if (sched_setaffinity(0, sizeof one, one) == 0) sched_setaffinity(0, sizeof masks_, masks_);
}

void try_threads(int count) {
  std::mutex gate;
  std::deque<PinnedThread> threads;
  const std::lock_guard closed(gate);  // opens before the threads are joined
  while (count-- > 0) threads.emplace_back(std::vector<int>(), [&] { const std::lock_guard pass(gate); });
}

}  // namespace intelgemm
