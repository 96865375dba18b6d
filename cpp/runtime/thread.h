// A thread that is born on the given CPUs, so that its creator's affinity never changes.
#pragma once

#include <pthread.h>
#include <sched.h>

#include <functional>
#include <vector>

#include "base/sizes.h"

namespace intelgemm {

constexpr int kCpuSets = 8;  // in a mask, since one cpu_set_t holds only 1024 CPUs

class PinnedThread : Uncopyable {
 public:
  // Where Linux refuses those CPUs, or none are given, it runs wherever its creator may. Throws
  // std::system_error if it cannot start at all.
  PinnedThread(const std::vector<int>& cpus, std::function<void()> body);
  ~PinnedThread() { pthread_join(handle_, nullptr); }

  bool is_pinned() const { return is_pinned_; }

 private:
  // Returns 0 or an errno. Without `cpus` the thread is not pinned.
  int start(const std::vector<int>& cpus);

  std::function<void()> body_;
  pthread_t handle_;
  bool is_pinned_ = false;
};

// The CPUs on which the calling thread may run.
class Affinity {
 public:
  Affinity();
  bool allows(int cpu) const { return CPU_ISSET_S(size_t(cpu), sizeof masks_, masks_); }
  // Moves the calling thread to one of them, and leaves it free to move on.
  void move_to(int cpu) const;

 private:
  cpu_set_t masks_[kCpuSets] = {};
};

// Has this many threads alive at once and ends them, or throws as PinnedThread does.
void try_threads(int count);

}  // namespace intelgemm
