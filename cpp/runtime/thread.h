// A thread that is born on the given CPUs, so that its creator's affinity never changes.
#pragma once

#include <pthread.h>

#include <functional>
#include <vector>

namespace intelgemm {

class PinnedThread {
 public:
  // Throws std::system_error if Linux refuses.
  PinnedThread(const std::vector<int>& cpus, std::function<void()> body);
  ~PinnedThread() { pthread_join(handle_, nullptr); }
  PinnedThread(const PinnedThread&) = delete;
  PinnedThread& operator=(const PinnedThread&) = delete;

 private:
  std::function<void()> body_;
  pthread_t handle_;
};

// Has this many threads alive at once and ends them, or throws as PinnedThread does.
void try_threads(const std::vector<int>& cpus, int count);

}  // namespace intelgemm
