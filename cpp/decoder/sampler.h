// Chooses the next token from its logits, on the team. Nothing here sorts the vocabulary.
//
// The vocabulary is cut into *pieces* of a fixed size. Each is summed alone, and the sums are added in order.
// So a seed gives the same tokens on any team.
#pragma once

#include <cmath>
#include <limits>
#include <map>
#include <numeric>
#include <random>

#include "program/executor.h"
#include "schedule/knobs.h"

namespace intelgemm {

// They apply in this order, as in transformers.
struct SamplerSettings {
  float repetition_penalty;
  float temperature;  // 0 takes the likeliest token
  int top_k;          // all the tokens that tie with the last one stay too
  double top_p;
  uint64_t seed;
  float log_min_p = -100;  // of the least weight that stays, where the likeliest token weighs 1
};

// Every CPU has vectors of this width, so all of them sum in the same order.
typedef float Four __attribute__((vector_size(16), may_alias));

typedef int32_t FourInts __attribute__((vector_size(16)));

constexpr int kFour = 4, kSums = 4;

constexpr float kInfinity = std::numeric_limits<float>::infinity();

inline const Four* vectors(const float* values) { return reinterpret_cast<const Four*>(values); }

inline Four* vectors(float* values) { return reinterpret_cast<Four*>(values); }

inline Four larger(Four a, Four b) { return a > b ? a : b; }

class Sampler {
 public:
  Sampler(ExecutorPtr executor, const LightKnobs& knobs, int vocabulary, const SamplerSettings& settings)
      : executor_(std::move(executor)),
        knobs_(knobs),
        vocabulary_(vocabulary),
        settings_(settings),
        random_(settings.seed),
        pieces_(size_t(ceil_div(vocabulary, kPiece))),
        offsets_(pieces_.size()),
        tops_(pieces_.size()),
        samples_(pieces_.size()),
        sums_(pieces_.size()),
        between_(size_t(vocabulary)),
        counts_(pieces_.size()) {
    std::fill_n(pieces_.back().logits, kPiece, -kInfinity);
  }

  // The repetition penalty applies to this token from now on.
  void note(int token) { pieces_.at(size_t(token / kPiece)).is_seen[token % kPiece] = 1; }
  // From now on this is added to the token's logit, after the repetition penalty.
  void set_offset(int token, float offset) { offsets_.at(size_t(token / kPiece))[token % kPiece] = offset; }
  // It notes the token too.
  int choose(const float* logits) {
    const DefaultFloatMode mode;
    for_each_piece([&](int piece) { take(logits, piece); });
    int token = likeliest();
    if (settings_.temperature > 0 && std::isfinite(tops_[token / kPiece])) token = draw_from_nucleus(token);
    note(token);
    return token;
  }

 private:
  static constexpr int kPiece = 256;
  struct alignas(kLine) Piece {
    float logits[kPiece], weights[kPiece];
    int8_t is_seen[kPiece];
  };
  // The tokens whose logits are higher than this one, or the same with a lower index.
  struct Ahead {
    float logit;
    int token;
  };

  // Two logits, and how many are at least as high as each.
  struct Bounds {
    float low, high;
    int from_low, from_high;
  };

  template <class Body>
  void for_each_piece(const Body& body) {
    Dispatch dispatch(*executor_);
    append_loop(dispatch.program(), "sample", int(pieces_.size()),
                knobs_.threads_for(vocabulary_ * kFloatBytes), [&body](int, int piece) { body(piece); });
    dispatch.run();
  }

  void take(const float* logits, int index) {
    Piece& piece = pieces_[index];
    const int first = index * kPiece, count = std::min(kPiece, vocabulary_ - first);
    std::copy_n(logits + first, count, piece.logits);
    Four* const values = vectors(piece.logits);
    const float penalty = settings_.repetition_penalty;
    if (penalty != 1 && std::memchr(piece.is_seen, 1, kPiece)) {
      std::copy_n(piece.is_seen, kPiece, piece.weights);
      for (int i = 0; i < kPiece / kFour; ++i) {
        const Four lowered = values[i] < 0 ? values[i] * penalty : values[i] / penalty;
        values[i] = vectors(piece.weights)[i] > 0 ? lowered : values[i];
      }
    }
    for (const auto& [place, offset] : offsets_[index]) piece.logits[place] += offset;
    Four tops[kSums];
    std::fill_n(tops, kSums, Four{} - kInfinity);
    for (int at = 0; at < kPiece / kFour; at += kSums)
      for (int i = 0; i < kSums; ++i) tops[i] = larger(values[at + i], tops[i]);
    const Four top = larger(larger(tops[0], tops[1]), larger(tops[2], tops[3]));
    tops_[index] = std::max({top[0], top[1], top[2], top[3]});
    samples_[index] = std::max(-kInfinity, piece.logits[index * 97 % kPiece]);  // from no fixed column
  }

  int likeliest() const {
    const auto top = std::max_element(tops_.begin(), tops_.end());
    const int piece = int(top - tops_.begin());
    const float* const logits = pieces_[piece].logits;
    return piece * kPiece + int(std::find(logits, logits + kPiece, *top) - logits) % kPiece;
  }

  int count_from(float lowest) {
    for_each_piece([&](int piece) {
      FourInts counts = {};
      const Four* const logits = vectors(pieces_[piece].logits);
      if (tops_[piece] >= lowest)
        for (int i = 0; i < kPiece / kFour; ++i) counts -= logits[i] >= lowest;
      counts_[piece] = counts[0] + counts[1] + counts[2] + counts[3];
    });
    return std::accumulate(counts_.begin(), counts_.end(), 0);
  }

  // Counting the logits from a few of their own values narrows the bounds, until few lie between them.
  Bounds bounds_of_rank(int rank) {
    constexpr int kFew = 400, kGuesses = 6;
    // The best logits of the pieces are a sample of the best logits. Otherwise it takes one of each piece.
    const bool is_near_top = rank <= int(pieces_.size());
    std::vector<float> sample = is_near_top ? tops_ : samples_;
    Bounds bounds{-kInfinity, kInfinity, vocabulary_, 0};
    auto first = sample.begin(), end = sample.end();
    for (int turn = 0; first != end && bounds.from_low - bounds.from_high > kFew; ++turn) {
      const int64_t size = end - first;
      int64_t higher = size * (rank - bounds.from_high) / (bounds.from_low - bounds.from_high);
      if (turn == 0 && is_near_top) higher = rank - 1;
      if (turn >= kGuesses) higher = size / 2;
      const auto guess = end - 1 - std::min(higher, size - 1);
      std::nth_element(first, guess, end);
      const float logit = *guess;
      if (const int count = count_from(logit); count >= rank) {
        bounds.low = logit;
        bounds.from_low = count;
        first = std::partition(guess, end, [=](float each) { return each == logit; });
      } else {
        bounds.high = logit;
        bounds.from_high = count;
        end = std::partition(first, guess, [=](float each) { return each < logit; });
      }
    }
    return bounds;
  }

  // Rank 1 is the highest.
  float logit_of_rank(int rank) {
    const Bounds bounds = bounds_of_rank(rank);
    std::atomic<int> found{0};
    for_each_piece([&, low = bounds.low, high = bounds.high](int index) {
      if (!(tops_[index] > low)) return;
      const float* const logits = pieces_[index].logits;
      float own[kPiece];
      int count = 0;
      for (int at = 0; at < kPiece; at += kFour * kSums) {
        const Four* const some = vectors(logits + at);
        FourInts any = {};
        for (int i = 0; i < kSums; ++i) any |= (some[i] > low) & (some[i] < high);
        if ((any[0] | any[1] | any[2] | any[3]) == 0) continue;
        for (int i = at; i < at + kFour * kSums; ++i) {
          own[count] = logits[i];
          count += (logits[i] > low) & (logits[i] < high);
        }
      }
      if (count > 0) std::copy_n(own, count, between_.begin() + found.fetch_add(count));
    });
    if (bounds.from_high + found < rank) return bounds.low;
    const auto end = between_.begin() + found, wanted = end - (rank - bounds.from_high);
    std::nth_element(between_.begin(), wanted, end);
    return *wanted;
  }

  // The likeliest token weighs 1.
  void weigh(int index, float top) {
    Piece& piece = pieces_[index];
    const float factor = 1 / std::max(settings_.temperature, 1e-30f);
    for (int i = 0; i < kPiece / kFour; ++i)
      vectors(piece.weights)[i] = larger((vectors(piece.logits)[i] - top) * factor, Four{} - 80);
    knobs_.kernels->exponentials(piece.weights, kPiece);
  }

  float weight_in(int index, Ahead ahead) const {
    if (tops_[index] < ahead.logit) return 0;
    const Piece& piece = pieces_[index];
    const Four *const logits = vectors(piece.logits), *const weights = vectors(piece.weights);
    const int ties = ahead.token - index * kPiece;  // the first so many of the piece count if they tie
    Four sums[kSums] = {};
    auto add_those = [&](auto&& counts) {
      for (int at = 0; at < kPiece / kFour; at += kSums) {
        for (int i = at; i < at + kSums; ++i)
          sums[i - at] += Four(FourInts(weights[i]) & counts(logits[i], i));
      }
    };
    if (ties <= 0) {
      add_those([&](Four some, int) { return some > ahead.logit; });
    } else if (ties >= kPiece) {
      add_those([&](Four some, int) { return some >= ahead.logit; });
    } else {
      add_those([&](Four some, int at) {
        return (some > ahead.logit) | ((some == ahead.logit) & (FourInts{0, 1, 2, 3} + at * kFour < ties));
      });
    }
    const Four sum = (sums[0] + sums[1]) + (sums[2] + sums[3]);
    return (sum[0] + sum[1]) + (sum[2] + sum[3]);
  }

  // `sums_` has the weights of the tokens that are ahead. The last candidate gets what rounding leaves.
  int draw(Ahead ahead, double total) {
    double left = double(random_() >> 11) * 0x1p-53 * total;
    int index = 0;
    for (int i = 0; i < int(sums_.size()) && left >= 0; ++i)
      if (sums_[i] > 0) left -= sums_[index = i];
    left += sums_[index];
    const Piece& piece = pieces_[index];
    int chosen = 0;
    for (int i = 0, token = index * kPiece; i < kPiece && left >= 0; ++i, ++token) {
      if (piece.logits[i] > ahead.logit || (piece.logits[i] == ahead.logit && token < ahead.token)) {
        left -= piece.weights[i];
        chosen = token;
      }
    }
    return chosen;
  }

  // The *nucleus* is the fewest tokens that have top_p of the weight. A token is in it if those ahead of it
  // have less. If it is not, then the nucleus lies among those, and the next draw is from them alone.
  int draw_from_nucleus(int likeliest) {
    const float top = tops_[likeliest / kPiece], lowest = std::numeric_limits<float>::lowest();
    const bool has_top_k = settings_.top_k < vocabulary_;
    Ahead ahead{has_top_k ? std::max(logit_of_rank(settings_.top_k), lowest) : lowest, vocabulary_};
    auto total = [&] { return std::accumulate(sums_.begin(), sums_.end(), 0.0); };
    for_each_piece([&](int piece) {
      if (tops_[piece] >= ahead.logit) weigh(piece, top);
      sums_[piece] = weight_in(piece, ahead);
    });
    double weight = total();
    const double nucleus = settings_.top_p * weight;
    if (nucleus <= 1) return likeliest;
    if (settings_.log_min_p > -100) {
      ahead.logit = std::max(ahead.logit, top + settings_.log_min_p * settings_.temperature);
      for_each_piece([&](int piece) { sums_[piece] = weight_in(piece, ahead); });
      weight = total();
    }
    for (;;) {
      const int token = draw(ahead, weight);
      if (settings_.top_p >= 1) return token;
      ahead = {pieces_[token / kPiece].logits[token % kPiece], token};
      for_each_piece([&](int piece) { sums_[piece] = weight_in(piece, ahead); });
      weight = total();
      if (weight < nucleus) return token;
    }
  }

  const ExecutorPtr executor_;
  const LightKnobs knobs_;
  const int vocabulary_;
  const SamplerSettings settings_;
  std::mt19937_64 random_;
  std::vector<Piece> pieces_;
  std::vector<std::map<int, float>> offsets_;  // for each piece, by the token's place in it
  // For each piece: its highest logit, one at random, and the weight of its tokens in the draw.
  std::vector<float> tops_, samples_, sums_;
  std::vector<float> between_;  // the logits between two bounds, in any order
  std::vector<int> counts_;
};

}  // namespace intelgemm
