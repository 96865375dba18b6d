#include "runtime/thread.h"

#include <signal.h>

#include <cerrno>
#include <deque>
#include <mutex>
#include <system_error>
#include <utility>

namespace intelgemm {

PinnedThread::PinnedThread(const std::vector<int>& cpus, std::function<void()> body)
    : body_(std::move(body)) {
  // The process's signals are for the host's threads; only a thread's own faults stay open.
  sigset_t blocked;
  sigset_t before;
  sigfillset(&blocked);
  for (int fault : {SIGSEGV, SIGBUS, SIGILL, SIGFPE}) sigdelset(&blocked, fault);
  pthread_sigmask(SIG_SETMASK, &blocked, &before);
  int error = start(cpus);
  if (error != 0 && error != EAGAIN) error = start({});
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  if (error != 0) throw std::system_error(error, std::generic_category(), "cannot start a thread");
  pthread_setname_np(handle_, "intelgemm");
}

int PinnedThread::start(const std::vector<int>& cpus) {
  constexpr size_t kStackBytes = 1 << 20;
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, kStackBytes);
  is_pinned_ = !cpus.empty();
  if (is_pinned_) {
    cpu_set_t masks[kCpuSets] = {};
    for (int cpu : cpus) CPU_SET_S(size_t(cpu), sizeof masks, masks);
    pthread_attr_setaffinity_np(&attributes, sizeof masks, masks);
  }
  auto run_body = [](void* self) -> void* {
    static_cast<PinnedThread*>(self)->body_();
    return nullptr;
  };
  const int error = pthread_create(&handle_, &attributes, run_body, this);
  pthread_attr_destroy(&attributes);
  return error;
}

Affinity::Affinity() { sched_getaffinity(0, sizeof masks_, masks_); }

void Affinity::move_to(int cpu) const {
  cpu_set_t one[kCpuSets] = {};
  CPU_SET_S(size_t(cpu), sizeof one, one);
  if (sched_setaffinity(0, sizeof one, one) == 0) sched_setaffinity(0, sizeof masks_, masks_);
}

void try_threads(int count) {
  std::mutex gate;
  std::deque<PinnedThread> threads;
  const std::lock_guard closed(gate);  // opens before the threads are joined
  for (int i = 0; i < count; ++i)
    threads.emplace_back(std::vector<int>(), [&] { const std::lock_guard pass(gate); });
}

}  // namespace intelgemm
