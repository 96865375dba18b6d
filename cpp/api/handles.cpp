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

std::shared_ptr<Layer> find(int64_t number) {
  Registry& registry = fork_safe_global<Registry>();
  std::lock_guard lock(registry.mutex);
  const auto found = registry.layers.find(number);
  return found == registry.layers.end() ? nullptr : found->second;
}

}  // namespace

Handle::Handle(std::shared_ptr<Layer> layer) {
  Registry& registry = fork_safe_global<Registry>();
  std::lock_guard lock(registry.mutex);
  registry.layers.emplace(number_ = registry.next++, std::move(layer));
}

Handle::~Handle() {
  const std::shared_ptr<Layer> layer = find(number_);  // so that it is not destroyed under the lock
  Registry& registry = fork_safe_global<Registry>();
  std::lock_guard lock(registry.mutex);
  registry.layers.erase(number_);
}

Status call_by_handle(int64_t handle, const void* x, void* out, int64_t dtype, int64_t rows,
                      int64_t* widths) noexcept try {
  const std::shared_ptr<Layer> layer = find(handle);
  if (!layer) return Status::stale_handle;
  const Op& op = layer->op();
  if (std::exchange(widths[0], op.ic()) != op.ic()) return Status::wrong_ic;
  if (std::exchange(widths[1], op.oc(0)) != op.oc(0)) return Status::wrong_oc;
  const int64_t column_bytes = rows * size_of(Dtype(dtype));
  std::vector<uint8_t> copy;
  if (overlap(x, column_bytes * op.ic(), out, column_bytes * op.oc(0))) {
    copy.assign(static_cast<const uint8_t*>(x), static_cast<const uint8_t*>(x) + column_bytes * op.ic());
    x = copy.data();
  }
  layer->run({x, Dtype(dtype), rows, &out});
  return Status::ok;
} catch (const std::bad_alloc&) {
  return Status::out_of_memory;
} catch (const std::exception&) {
  return Status::failed;
}

}  // namespace intelgemm
