// Rounds rotated weights to levels, so that their products with typical rows err as little as may be.
//
// Rows are modelled as a few *directions* that many inputs share, plus noise with a variance for each input.
// A channel's weights are rounded a chain at a time; see levels.h. Each is first moved, to cancel what the
// earlier ones have erred along the directions. That is GPTQ's *error feedback*, for a covariance of low rank
// plus a diagonal.
//
// Every sum has a fixed order, so the result is the same on any CPU.
#pragma once

#include <cstdint>
#include <vector>

#include "formats/format.h"

namespace intelgemm {

class Rounder {
 public:
  static constexpr int kMaxRank = 128;

  // `variances` are positive. `directions` is [rank][ic], and each has the size that rows have along it.
  Rounder(FormatId id, int ic, const float* variances, int rank, const float* directions);

  // Rounds up to 16 rows, which lie `stride` floats apart. It writes plain integers [channels][ic], and a
  // scale for each row, which is NaN if the row is not finite.
  void round_panel(const float* rows, int64_t stride, int channels, int8_t* integers, float* scales) const;

 private:
  static constexpr int kPlaces = 512;  // the halves of a byte's steps
  static constexpr int kBins = 96;     // of the magnitudes in a row, up to its largest
  static constexpr int kTries = 32;    // of a row's scale

  // What an error in one input's weights costs. Feedback cancels one along the directions, unless it comes
  // from clipping: a super weight spreads over a whole block, and clipping that changes it by a large part.
  struct Importance {
    float variance;
    float along_directions;
  };
  struct Unit;

  void list_nearest_levels(const Traits& traits);
  void tabulate_errors();
  void compute_gains();
  float best_scale(const float* row) const;
  void round_chain(int first_input, int place, int length, Unit& unit) const;

  const int ic_;
  const int rank_;
  std::vector<Importance> importances_;
  std::vector<float> directions_;  // [ic][rank]
  std::vector<float> gains_;       // [ic][rank]: how far to move a weight, for the error along each direction
  // For a weight at some place: the nearest level, by whether it is mirrored and whether it is odd. Each is a
  // float whose lowest byte, which a level does not need, holds the plain integer.
  int32_t nearest_[kPlaces][2][2];
  float steps_[kTries];             // each try's scale, for a row whose largest magnitude is 1
  float errors_[kBins][kTries];     // the squared error of such a row's weight
  float clippings_[kBins][kTries];  // the same where it is clipped, and else 0
};

}  // namespace intelgemm
