// What things cost on the modelled machine, and what is noted of each stage. costs.py and stages.py have the
// same fields in the same order, and explain them.
#pragma once

#include "runtime/board.h"

namespace xeon {

// A *distance* is 0 within a node, 1 within a socket, and 2 between sockets.
constexpr int kDistances = 3;
constexpr int kNodesInSocket = 3;
constexpr int kSockets = 2;

struct Costs {
  double trip[kDistances], llc[kDistances], dram[kDistances];
  double hot, window, node_gbps, node_llc_gbps, access, l2_gbps, products, amx_products;
  double float_group_products, list_row, list_entry, hidden_list;
  double norm, quantize, gate, outliers, rotate, quantize_head, repack, softmax, second_part, add_value,
      encode, convolve, delta_product;
  double with_groups, amx_with_groups, unpacking_rows, amx_unpacking_rows;
};

struct Record {
  char task[128];
  double start, serial, end, shares, busy_seats, bytes, products;
  double weights, dram, remote_weights, lines[kDistances];
  double stall, prepare, longest_attend, first_weight;
};

constexpr int kMaxRecords = 1 << 14;

}  // namespace xeon

// Python reads and writes these.
extern "C" {
xeon::Costs xeon_costs;
xeon::Record xeon_records[xeon::kMaxRecords];
int xeon_record_count;
double xeon_build_ns;  // of the last program
int xeon_node_of_cpu[intelgemm::kMaxThreads];
int xeon_nodes = 1;
}
