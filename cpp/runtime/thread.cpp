#include "runtime/thread.h"

#include <sched.h>
#include <signal.h>

#include <algorithm>
#include <deque>
#include <mutex>
#include <string>
#include <system_error>

namespace intelgemm {

PinnedThread::PinnedThread(const std::vector<int>& cpus, std::function<void()> body)
    : body_(std::move(body)) {
  std::vector<cpu_set_t> mask(size_t(*std::max_element(cpus.begin(), cpus.end())) / CPU_SETSIZE + 1);
  const size_t mask_bytes = mask.size() * sizeof(cpu_set_t);
  for (int cpu : cpus) CPU_SET_S(size_t(cpu), mask_bytes, mask.data());
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, 1 << 20);
  pthread_attr_setaffinity_np(&attributes, mask_bytes, mask.data());

  // The process's signals are for the host's threads; only a thread's own faults stay open.
  sigset_t blocked, before;
  sigfillset(&blocked);
  for (int fault : {SIGSEGV, SIGBUS, SIGILL, SIGFPE}) sigdelset(&blocked, fault);
  pthread_sigmask(SIG_SETMASK, &blocked, &before);
  auto start = [](void* self) -> void* {
    static_cast<PinnedThread*>(self)->body_();
    return nullptr;
  };
  const int error = pthread_create(&handle_, &attributes, start, this);
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  pthread_attr_destroy(&attributes);
  if (error != 0) {
    throw std::system_error(error, std::generic_category(),
                            "cannot start a thread on CPU " + std::to_string(cpus[0]));
  }
  pthread_setname_np(handle_, "intelgemm");
}

void try_threads(const std::vector<int>& cpus, int count) {
  std::mutex gate;
  std::deque<PinnedThread> threads;
  const std::lock_guard closed(gate);  // opens before the threads are joined
  while (count-- > 0) threads.emplace_back(cpus, [&] { const std::lock_guard pass(gate); });
}

}  // namespace intelgemm
