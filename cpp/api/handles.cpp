#include "api/handles.h"

#include <random>
#include <unordered_map>
#include <utility>

namespace intelgemm {
namespace {

struct Registry {
  std::mutex mutex;
  std::unordered_map<int64_t, std::shared_ptr<Layer>> layers;
  // A random start, so that a number frozen into code that another process cached names no layer here.
  int64_t next = int64_t(std::random_device()() >> 2) << 32 | 1;
};

}  // namespace

std::shared_ptr<Layer> find_layer(int64_t number) {
  Registry& registry = fork_safe_global<Registry>();
  std::lock_guard lock(registry.mutex);
  const auto found = registry.layers.find(number);
  return found == registry.layers.end() ? nullptr : found->second;
}

Handle::Handle(std::shared_ptr<Layer> layer) {
  Registry& registry = fork_safe_global<Registry>();
  std::lock_guard lock(registry.mutex);
  registry.layers.emplace(number_ = registry.next++, std::move(layer));
}

Handle::~Handle() {
  const std::shared_ptr<Layer> layer = find_layer(number_);  // so that it is not destroyed under the lock
  Registry& registry = fork_safe_global<Registry>();
  std::lock_guard lock(registry.mutex);
  registry.layers.erase(number_);
}

}  // namespace intelgemm
