// How a matrix's panels, and a stage's shares, are divided among the NUMA nodes.
// `node_ends` has, for each node, the seat after its last.
#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include "runtime/board.h"

namespace intelgemm {

using Range = std::pair<int, int>;  // the first, and the one after the last

// A node holds panels in proportion to its seats. `number` moves the rounding from matrix to matrix, so that
// the spare panels of many go to all the nodes alike.
inline Range panels_of_node(int panels, const std::vector<int>& node_ends, size_t node, uint32_t number = 0) {
  // Fractions of 2^32. Steps of the golden ratio spread evenly.
  constexpr uint32_t kGoldenRatio = 0x9E3779B9u;
  constexpr uint32_t kHalf = 0x80000000u;
  const int64_t seats = node_ends.back();
  const int64_t rounding = uint32_t(number * kGoldenRatio + kHalf) * seats >> 32;
  auto panels_before = [&](int seat) { return int((int64_t(panels) * seat + rounding) / seats); };
  return {panels_before(node > 0 ? node_ends[node - 1] : 0), panels_before(node_ends[node])};
}

// The shares that read a node's panels: those of its threads, or all if some node has no share.
inline Range shares_of_node(int shares, const std::vector<int>& node_ends, int node) {
  const Range all(0, shares);
  if (node_ends.size() <= 1) return all;
  Range of_node = all;
  int begin = 0;
  for (int index = 0; index < int(node_ends.size()); ++index) {
    const int end = first_share_from(node_ends[index], node_ends.back(), shares);
    if (end == begin) return all;
    if (index == node) of_node = {begin, end};
    begin = end;
  }
  return of_node;
}

// Shares that divide the same work among them.
struct Peers {
  int first_share;
  int count;
  bool take_all_nodes;  // or else the work of `node` alone
  int node;
};

inline Peers peers_of(int share, int shares, const std::vector<int>& node_ends) {
  for (int node = 0;; ++node) {
    const auto [first, end] = shares_of_node(shares, node_ends, node);
    if (share < end)
      return {
          .first_share = first, .count = end - first, .take_all_nodes = end - first == shares, .node = node};
  }
}

// The range of costs that is a share's. node_start(i) is the cost of all the work on the nodes before i.
template <class NodeStart>
std::pair<int64_t, int64_t> cost_range(int share, int shares, const std::vector<int>& node_ends,
                                       NodeStart&& node_start) {
  const Peers peers = peers_of(share, shares, node_ends);
  const int64_t start = peers.take_all_nodes ? 0 : node_start(peers.node);
  const int64_t cost = node_start(peers.take_all_nodes ? int(node_ends.size()) : peers.node + 1) - start;
  const int rank = share - peers.first_share;
  return {start + cost * rank / peers.count, start + cost * (rank + 1) / peers.count};
}

}  // namespace intelgemm
