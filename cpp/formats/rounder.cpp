#include "formats/rounder.h"

#include <algorithm>
#include <cmath>

#include "base/sizes.h"
#include "formats/levels.h"

namespace intelgemm {
namespace {

constexpr int kLanes = 4;
constexpr int kParts = kPanelWidth / kLanes;
typedef float Floats __attribute__((vector_size(kLanes * sizeof(float))));
typedef uint32_t Words __attribute__((vector_size(kLanes * sizeof(uint32_t))));
typedef float Pair __attribute__((vector_size(2 * sizeof(float))));
typedef int32_t Ints __attribute__((vector_size(kLanes * sizeof(int32_t))));

constexpr float kTiniest = 0x1p-110f;  // a row with no larger weight counts as zeros

// The index of the half step in which a value lies, counted from -128.
template <class T>
T place_of(T value) {
  const T place = value * 2.0f + 256.0f;
  const T from_zero = place > 0.0f ? place : T{};
  return from_zero < 511.0f ? from_zero : T{} + 511.0f;
}

// Without its sign, a float orders as an integer does, and NaN and infinity come out on top.
float largest_magnitude(const float* row, int count) {
  int32_t largest = 0;
  for (int i = 0; i < count; ++i) largest = std::max(largest, load<int32_t>(row + i) & INT32_MAX);
  return load<float>(&largest);
}

// The inputs of a chain are first, first + 4 and so on. This gives how many lie before the unit's or row's
// end.
int chain_length(int first, int ic) { return std::min(int(ceil_div(ic - first, kQuadInputs)), kUnitQuads); }

template <int A, int B, int C, int D>
Ints shuffled(Ints x, Ints y) {
#if defined(__clang__)
  return __builtin_shufflevector(x, y, A, B, C, D);
#else
  return __builtin_shuffle(x, y, Ints{A, B, C, D});
#endif
}

// Lane i of column j is value j of row i.
void transpose(const Ints (&rows)[kLanes], Ints* columns) {
  const Ints lows[] = {shuffled<0, 4, 1, 5>(rows[0], rows[1]), shuffled<0, 4, 1, 5>(rows[2], rows[3])};
  const Ints highs[] = {shuffled<2, 6, 3, 7>(rows[0], rows[1]), shuffled<2, 6, 3, 7>(rows[2], rows[3])};
  columns[0] = shuffled<0, 1, 4, 5>(lows[0], lows[1]);
  columns[1] = shuffled<2, 3, 6, 7>(lows[0], lows[1]);
  columns[2] = shuffled<0, 1, 4, 5>(highs[0], highs[1]);
  columns[3] = shuffled<2, 3, 6, 7>(highs[0], highs[1]);
}

Ints selected(Ints mask, Ints if_set, Ints if_clear) { return ((if_set ^ if_clear) & mask) ^ if_clear; }

float level_in(int32_t entry) {
  const int32_t bits = entry & ~0xFF;
  return load<float>(&bits);
}

}  // namespace

// One unit of a panel, with a lane for each channel. A *part* is the channels of one vector.
struct Rounder::Unit {
  float weights[kUnitInputs][kPanelWidth];  // in steps of each channel's scale
  Words quads[kUnitQuads][kParts];          // of plain integers
  Floats erred[kMaxRank][kParts];           // by all the inputs so far, along each direction
};

Rounder::Rounder(FormatId id, int ic, const float* variances, int rank, const float* directions)
    : ic_(ic), rank_(rank), importances_(size_t(ic)), directions_(size_t(ic) * rank) {
  for (int input = 0; input < ic; ++input) {
    importances_[input].variance = variances[input];
    for (int i = 0; i < rank; ++i) {
      const float size = directions[i * ic + input];
      directions_[input * rank + i] = size;
      importances_[input].along_directions += size * size;
    }
  }
  list_nearest_levels(kTraits[id]);
  tabulate_errors();
  compute_gains();
}

// In a format without chains, all four choices are the same.
void Rounder::list_nearest_levels(const Traits& traits) {
  const int count = 1 << traits.bits;
  for (int place = 0; place < kPlaces; ++place) {
    const float middle = (float(place) - 255.5f) / 2;
    for (int choice = 0; choice < 4; ++choice) {
      const int is_mirrored = choice / 2;
      const int is_odd = choice % 2;
      const int mirror = traits.is_chained && is_mirrored ? kMirror : 0;
      float best = INFINITY;
      for (int stored = traits.is_chained ? is_odd : 0; stored < count; stored += 1 + traits.is_chained) {
        const auto value = float((code_of(traits, stored) ^ mirror) - traits.centre);
        if (std::fabs(value - middle) >= std::fabs(best - middle)) continue;
        best = value;
        nearest_[place][is_mirrored][is_odd] = load<int32_t>(&value) | uint8_t(stored - count / 2);
      }
    }
  }
}

// The tries range from a scale that clips nothing to one that clips at a quarter of the largest weight.
void Rounder::tabulate_errors() {
  constexpr float kCoarsest = 1.15f / 127;
  constexpr float kFinerBy = 0.953f;
  constexpr float kClippedFrom = 110;  // about the largest level
  float step = kCoarsest;
  for (int i = 0; i < kTries; ++i, step *= kFinerBy) {
    steps_[i] = step;
    for (int bin = 0; bin < kBins; ++bin) {
      const float weight = (float(bin) + 0.5f) / kBins;
      errors_[bin][i] = 0;
      for (const float value : {weight / step, -weight / step}) {
        for (const auto& levels : nearest_[int(place_of(value))]) {
          const float error =
              std::min(std::fabs(level_in(levels[0]) - value), std::fabs(level_in(levels[1]) - value)) * step;
          errors_[bin][i] += error * error;
        }
      }
      clippings_[bin][i] = weight / step > kClippedFrom ? errors_[bin][i] : 0;
    }
  }
}

// It goes backwards through the chains. `cost` is the quadratic form that gives what an error along the
// directions costs, once this chain and the later ones have cancelled as much of it as pays.
void Rounder::compute_gains() {
  gains_.resize(directions_.size());
  std::vector<double> cost(size_t(rank_) * rank_);
  for (int i = 0; i < rank_; ++i) cost[i * rank_ + i] = 1;
  double slope[kMaxRank];
  auto find_slope = [&](int input) {
    std::fill_n(slope, rank_, 0.0);
    for (int i = 0; i < rank_; ++i) {
      for (int j = 0; j < rank_; ++j) slope[j] += cost[i * rank_ + j] * directions_[input * rank_ + i];
    }
  };
  auto take_in = [&](int input) {
    find_slope(input);
    double curvature = importances_[input].variance;
    for (int i = 0; i < rank_; ++i) curvature += slope[i] * directions_[input * rank_ + i];
    for (int i = 0; i < rank_; ++i) {
      const double factor = slope[i] / curvature;
      for (int j = 0; j < rank_; ++j) cost[i * rank_ + j] -= factor * slope[j];
    }
  };
  for (int chain = int(ceil_div(ic_, kUnitInputs)) * kQuadInputs - 1; chain >= 0; --chain) {
    const int first = chain / kQuadInputs * kUnitInputs + chain % kQuadInputs;
    const int end = first + chain_length(first, ic_) * kQuadInputs;
    for (int input = first; input < end; input += kQuadInputs) take_in(input);
    for (int input = first; input < end; input += kQuadInputs) {
      find_slope(input);
      for (int i = 0; i < rank_; ++i)
        gains_[input * rank_ + i] = float(slope[i] / importances_[input].variance);
    }
  }
}

// Of the tries, the one whose errors are least when each is weighted by its input's importance.
float Rounder::best_scale(const float* row) const {
  const float largest = largest_magnitude(row, ic_);
  if (!std::isfinite(largest)) return NAN;
  if (largest < kTiniest) return 0;

  Importance histogram[kBins] = {};
  const float to_bin = (kBins - 0.01f) / largest;
  for (int first = 0; first < ic_; first += kUnitInputs) {
    const int count = std::min(kUnitInputs, ic_ - first);
    int32_t bins[kUnitInputs];
    for (int i = 0; i < count; ++i) bins[i] = int32_t(std::fabs(row[first + i]) * to_bin);
    for (int i = 0; i < count; ++i) {
      const auto importance = load<Pair>(&importances_[first + i]);
      store(&histogram[bins[i]], load<Pair>(&histogram[bins[i]]) + importance);
    }
  }
  Floats sums[kTries / kLanes] = {};
  for (int bin = 0; bin < kBins; ++bin) {
    for (int i = 0; i < kTries / kLanes; ++i) {
      sums[i] += load<Floats>(errors_[bin] + i * kLanes) * histogram[bin].variance +
                 load<Floats>(clippings_[bin] + i * kLanes) * histogram[bin].along_directions;
    }
  }
  float errors[kTries];
  __builtin_memcpy(errors, sums, sizeof errors);
  return largest * steps_[std::min_element(errors, errors + kTries) - errors];
}

// Viterbi's search. Its state is whether the latest stored bits were odd, which mirrors the next level.
void Rounder::round_chain(int first_input, int place, int length, Unit& unit) const {
  struct Link {
    Ints nearest[4];       // as nearest_ has them
    Ints was_mirrored[2];  // on the best way to each state
  };
  Link links[kUnitQuads][kParts];
  const int rank = rank_;
  auto weights_at = [&](int index, int part) {
    return load<Floats>(unit.weights[place + index * kQuadInputs] + part * kLanes);
  };
  auto row_of = [&](const std::vector<float>& table, int index) {
    return table.data() + (first_input + index * kQuadInputs) * rank;
  };

  Floats targets[kUnitQuads][kParts];
  int32_t places[kUnitQuads][kPanelWidth];
  for (int index = 0; index < length; ++index) {
    const float* const gains = row_of(gains_, index);
    Floats moved[kParts];
    for (int part = 0; part < kParts; ++part) moved[part] = weights_at(index, part);
    for (int i = 0; i < rank; ++i) {
      for (int part = 0; part < kParts; ++part) moved[part] -= unit.erred[i][part] * gains[i];
    }
    for (int part = 0; part < kParts; ++part) {
      targets[index][part] = moved[part];
      store(places[index] + part * kLanes, __builtin_convertvector(place_of(moved[part]), Ints));
    }
  }

  Ints is_odd[kParts];
  for (int part = 0; part < kParts; ++part) {
    Floats costs[2] = {Floats{}, Floats{} + INFINITY};
    for (int index = 0; index < length; ++index) {
      Link& link = links[index][part];
      Ints by_lane[kLanes];
      for (int lane = 0; lane < kLanes; ++lane)
        by_lane[lane] = load<Ints>(nearest_[places[index][part * kLanes + lane]]);
      transpose(by_lane, link.nearest);
      Floats ways[4];
      for (int way = 0; way < 4; ++way) {
        const Floats error = Floats(link.nearest[way]) - targets[index][part];
        ways[way] = costs[way / 2] + error * error;
      }
      for (int state = 0; state < 2; ++state) {
        costs[state] = ways[2 + state] < ways[state] ? ways[2 + state] : ways[state];
        link.was_mirrored[state] = costs[state] != ways[state];
      }
    }
    is_odd[part] = costs[1] < costs[0];
  }

  for (int index = length - 1; index >= 0; --index) {
    Floats errors[kParts];
    for (int part = 0; part < kParts; ++part) {
      const Link& link = links[index][part];
      const Ints is_mirrored = selected(is_odd[part], link.was_mirrored[1], link.was_mirrored[0]);
      const Ints chosen = selected(is_mirrored, selected(is_odd[part], link.nearest[3], link.nearest[2]),
                                   selected(is_odd[part], link.nearest[1], link.nearest[0]));
      unit.quads[index][part] |= Words(chosen & 0xFF) << 8 * place;
      errors[part] = Floats(chosen & ~0xFF) - weights_at(index, part);
      is_odd[part] = is_mirrored;
    }
    const float* const direction = row_of(directions_, index);
    for (int i = 0; i < rank; ++i) {
      const float size = direction[i];
      for (int part = 0; part < kParts; ++part) unit.erred[i][part] += errors[part] * size;
    }
  }
}

void Rounder::round_panel(const float* rows, int64_t stride, int channels, int8_t* integers,
                          float* scales) const {
  float to_steps[kPanelWidth];
  for (int channel = 0; channel < channels; ++channel) {
    scales[channel] = best_scale(rows + channel * stride);
    to_steps[channel] = scales[channel] > 0 ? 1 / scales[channel] : 0;
  }
  Unit unit{};
  for (int first = 0; first < ic_; first += kUnitInputs) {
    const int count = std::min(kUnitInputs, ic_ - first);
    for (int channel = 0; channel < channels; ++channel) {
      if (to_steps[channel] == 0) continue;  // it may not be finite
      const float* const row = rows + channel * stride + first;
      for (int i = 0; i < count; ++i) unit.weights[i][channel] = row[i] * to_steps[channel];
    }
    __builtin_memset(unit.quads, 0, sizeof unit.quads);
    for (int place = 0; place < std::min(kQuadInputs, count); ++place)
      round_chain(first + place, place, chain_length(first + place, ic_), unit);
    for (int channel = 0; channel < channels; ++channel) {
      uint32_t quads[kUnitQuads];
      for (int quad = 0; quad < kUnitQuads; ++quad)
        quads[quad] = unit.quads[quad][channel / kLanes][channel % kLanes];
      __builtin_memcpy(integers + int64_t(channel) * ic_ + first, quads, size_t(count));
    }
  }
}

}  // namespace intelgemm
