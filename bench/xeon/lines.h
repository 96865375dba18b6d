// Caches, coherence and memory, a line at a time.
//
// A cache is modelled by age: a line stays in a core's L2 until so many others have entered it, and in the
// last-level cache until so many have come from memory.
#pragma once

#include "cores.h"

namespace xeon {

constexpr int64_t kL2Lines = 30'000;
constexpr int64_t kLlcLines = 2'000'000;
constexpr size_t kDirectoryEntries = 1 << 25;
constexpr size_t kHugePages = 1 << 26;

// Who has a line.
struct Entry {
  Address line;
  uint32_t version;  // counts the writes
  uint32_t writer_stamp;
  int64_t touched;           // by `llc_clock`
  int16_t writer;            // a core, or -1
  uint8_t home;              // the node whose memory has it
  uint8_t readers;           // a bit for each node that has read it since it was written
  double visible;            // when the last write shows
  double arrived[kSockets];  // when it reached each socket
  double busy[kSockets];     // until when each socket serves earlier requests for it
};

inline Entry* directory;
inline int8_t* bound_nodes;  // for each huge page, one more than the node that it is bound to
inline double memory_free[kSockets * kNodesInSocket];  // when each node's memory has served all requests
inline double mesh_free[kSockets * kNodesInSocket];    // likewise for its cores' requests to other caches
inline int64_t dram_lines;

inline int64_t llc_clock() { return dram_lines / xeon_nodes; }
inline int socket_of(int node) { return node / kNodesInSocket; }
inline int distance(int a, int b) {
  if (a == b) return 0;
  return socket_of(a) == socket_of(b) ? 1 : 2;
}
inline int8_t& binding_of(Address address) { return bound_nodes[(address >> 21) % kHugePages]; }
// Weights and keys lie in arenas, which are bound to a node. For other memory this is -1.
inline int arena_of(Address address) { return binding_of(address) - 1; }
inline size_t hash(Address value) { return value * 0x9E3779B97F4A7C15 >> 30; }

inline Copy* find_copy(Address line) {
  Copy* const set = core->cache + hash(line) % kCacheSets * kCacheWays;
  for (Copy* copy = set; copy != set + kCacheWays; ++copy) {
    if (copy->line == line) return core->stamp - copy->stamp < kL2Lines ? copy : nullptr;
  }
  return nullptr;
}

inline void keep_copy(Address line, uint32_t version, double ready) {
  Copy* const set = core->cache + hash(line) % kCacheSets * kCacheWays;
  Copy* slot = set;
  for (Copy* copy = set; copy != set + kCacheWays; ++copy) {
    if (copy->line == line || copy->stamp < slot->stamp) slot = copy;
    if (copy->line == line) break;
  }
  *slot = {.line = line, .version = version, .stamp = core->stamp, .ready = ready};
}

// When these lines have come from a node's memory, which serves requests in order.
inline double from_memory(int home, int lines) {
  const double* const latency = xeon_costs.dram;
  dram_lines += lines;
  record->dram += lines * kLine;
  memory_free[home] = larger(memory_free[home], core->now) + lines * kLine / xeon_costs.node_gbps;
  return larger(core->now + latency[0], memory_free[home]) + latency[distance(core->node, home)] - latency[0];
}

// When the mesh begins to bring the last of these lines from other caches. A node's cores share it.
inline double mesh_turn(int lines) {
  double& free = mesh_free[core->node];
  free = larger(free, core->now) + lines * kLine / xeon_costs.node_llc_gbps;
  return free;
}

inline Entry& entry_of(Address line, bool writes) {
  constexpr size_t kRun = 512;  // neighbours stay together, so a small run touches little of the table
  size_t at = (hash(line / kRun) * kRun + line % kRun) % kDirectoryEntries;
  while (directory[at].line && directory[at].line != line) at = (at + kRun + 1) % kDirectoryEntries;
  Entry& entry = directory[at];
  if (entry.line) return entry;
  static size_t used_entries = 0;
  ++used_entries;
  if (used_entries > kDirectoryEntries / 8 * 7) {
    std::fputs("this run touches more lines than the model can follow; take fewer rows\n", stderr);
    std::_Exit(1);
  }
  const int bound = arena_of(line * kLine);
  const int first_toucher = writes ? core->node : cores[0].node;
  entry.line = line;
  entry.touched = -kLlcLines;
  entry.writer = -1;
  entry.home = uint8_t(bound >= 0 ? bound : first_toucher);
  return entry;
}

// When a line arrives, and how far it has come.
struct Arrival {
  double time;
  int distance;
};

inline Arrival fetch_from_memory(Entry& entry) {
  entry.readers = 0;
  entry.writer = -1;
  for (double& arrived : entry.arrived) arrived = 0;
  return {.time = from_memory(entry.home, 1), .distance = distance(core->node, entry.home)};
}

// Who has a line that the running core asks for. A set of nodes has a bit for each.
struct Holders {
  int nodes;
  int near_nodes;     // all those of the core's socket
  bool is_in_writer;  // it is only in the L2 of another core, which wrote it

  explicit Holders(const Entry& entry)
      : nodes(entry.readers | (entry.writer >= 0 ? 1 << cores[entry.writer].node : 0)),
        near_nodes(((1 << kNodesInSocket) - 1) << kNodesInSocket * socket_of(core->node)),
        is_in_writer(entry.writer >= 0 && entry.writer != core->id && !entry.readers &&
                     cores[entry.writer].stamp - entry.writer_stamp < kL2Lines) {}

  bool any_near() const { return nodes & near_nodes; }
  bool any_far() const { return nodes & ~near_nodes; }
};

// `start` is when the socket begins to serve the request.
inline Arrival fetch_from_cache(const Entry& entry, const Holders& holders, bool writes, double start) {
  const bool is_at_home = core->node == entry.home;
  int far = 2;
  if (writes || holders.is_in_writer) {
    // The farthest holder must give the line up.
    if (!holders.any_far()) far = holders.nodes == 1 << core->node && is_at_home ? 0 : 1;
  } else if (holders.any_near()) {
    far = is_at_home ? 0 : 1;
  }
  const bool asks_a_core = holders.is_in_writer || (writes && entry.readers);
  return {.time = start + (asks_a_core ? xeon_costs.trip[far] : xeon_costs.llc[far]), .distance = far};
}

// Asks for a line that the core does not hold, and returns when it arrives.
inline double miss(Entry& entry, bool writes) {
  const int socket = socket_of(core->node);
  const Holders holders(entry);
  double start = larger(core->now, entry.visible);
  Arrival arrival;
  if (llc_clock() - entry.touched >= kLlcLines) {
    arrival = fetch_from_memory(entry);
  } else {
    // A line crosses to a socket once, and that socket then serves one request for it at a time.
    if (!writes && entry.readers & holders.near_nodes) start = larger(start, entry.arrived[socket]);
    start = larger(larger(start, entry.busy[socket]), mesh_turn(1));
    entry.busy[socket] = start + xeon_costs.hot;
    arrival = fetch_from_cache(entry, holders, writes, start);
  }
  record->lines[arrival.distance] += 1;
  entry.touched = llc_clock();
  ++core->stamp;
  if (writes) {
    ++entry.version;
    entry.writer = int16_t(core->id);
    entry.writer_stamp = core->stamp;
    entry.readers = 0;
    entry.visible = arrival.time;
  } else {
    if (!(entry.readers & holders.near_nodes)) {
      const bool was_in_socket = holders.any_near() && !holders.is_in_writer;
      entry.arrived[socket] = was_in_socket ? start : arrival.time - xeon_costs.llc[0];
    }
    entry.readers |= uint8_t(1 << core->node);
  }
  keep_copy(entry.line, entry.version, arrival.time);
  return arrival.time;
}

// Returns when the line is there. The core stalls only if its window of misses is full.
inline double request(Address line, bool writes) {
  Entry& entry = entry_of(line, writes);
  const bool is_writer = entry.writer == core->id;
  if (writes && is_writer && entry.visible > core->now) return entry.visible;  // both wait in its buffer
  Copy* const copy = find_copy(line);
  if (copy && copy->version == entry.version && (!writes || (is_writer && !entry.readers))) {
    entry.touched = llc_clock();
    if (writes) entry.writer_stamp = core->stamp;
    copy->stamp = core->stamp;
    return copy->ready;
  }
  core->latest_miss = (core->latest_miss + 1) % int(xeon_costs.window);
  double& slot = core->misses[core->latest_miss];
  stall_until(slot);
  wait_for_turn();
  slot = miss(entry, writes);
  return slot;
}

// A range whose misses overlap. The core waits for what it reads, and not for what it writes.
inline double request_range(const void* start, int64_t bytes, bool writes) {
  if (!is_active || bytes <= 0 || is_on_own_stack(Address(start))) return 0;
  double done = 0;
  for (Address line = Address(start) / kLine; line <= (Address(start) + bytes - 1) / kLine; ++line)
    done = larger(done, request(line, writes));
  return done;
}
inline void read(const void* start, int64_t bytes) { stall_until(request_range(start, bytes, false)); }
inline void write(const void* start, int64_t bytes) {
  const double done = request_range(start, bytes, true);
  core->stores_done = larger(core->stores_done, done);
}

}  // namespace xeon
