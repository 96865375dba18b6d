// Nothing here sorts the vocabulary. It is cut into *pieces* of a fixed size, which the threads share out.
// Each is summed alone, and the sums are added in order, so the bits do not depend on the team.
#include "decoder/sampler.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstring>
#include <limits>
#include <map>
#include <numeric>
#include <utility>
#include <vector>

#include "base/sizes.h"
#include "decoder/noise.h"
#include "kernels/kernels.h"
#include "program/executor.h"
#include "program/program.h"
#include "runtime/float_mode.h"
#include "schedule/knobs.h"

namespace intelgemm {
namespace {

// Every CPU has vectors of this width, so all of them sum in the same order. A comparison gives -1 in each
// lane where it holds, and 0 elsewhere.
typedef float Float4 __attribute__((vector_size(16), may_alias));
typedef int32_t Int4 __attribute__((vector_size(16)));

constexpr int kLanes = 4;
constexpr int kUnroll = 4;  // the vectors that a loop takes side by side
constexpr int kPieceVectors = kPieceTokens / kLanes;
constexpr float kInfinity = std::numeric_limits<float>::infinity();

const Float4* vectors(const float* values) { return reinterpret_cast<const Float4*>(values); }
Float4* vectors(float* values) { return reinterpret_cast<Float4*>(values); }
Float4 broadcast(float value) { return Float4{value, value, value, value}; }
// It gives b where a is NaN.
Float4 larger(Float4 a, Float4 b) { return a > b ? a : b; }

// A place in the order of the tokens, which is by falling logit and then by rising index. The *candidates*
// of a draw are the tokens ahead of one.
struct Cutoff {
  float logit = 0;
  int token = 0;

  bool admits(float its_logit, int its_token) const {
    return its_logit > logit || (its_logit == logit && its_token < token);
  }
};

// What one thread does with one piece. The last one is padded with logits of minus infinity.
struct alignas(kLine) Piece {
  float logits[kPieceTokens];
  float weights[kPieceTokens];
  int8_t is_seen[kPieceTokens];

  // Lowers the logits of the tokens that have been seen, and spoils the weights.
  void penalize(float penalty) {
    if (penalty == 1 || !std::memchr(is_seen, 1, kPieceTokens)) return;
    std::copy_n(is_seen, kPieceTokens, weights);  // as floats, which compare lane by lane with the logits
    const Float4* const seen = vectors(weights);
    Float4* const values = vectors(logits);
    for (int i = 0; i < kPieceVectors; ++i) {
      const Float4 lowered = values[i] < 0 ? values[i] * penalty : values[i] / penalty;
      values[i] = seen[i] > 0 ? lowered : values[i];
    }
  }

  // The highest logit that is not NaN.
  float highest() const {
    Float4 tops[kUnroll];
    std::fill_n(tops, kUnroll, broadcast(-kInfinity));
    for (int first = 0; first < kPieceVectors; first += kUnroll)
      for (int i = 0; i < kUnroll; ++i) tops[i] = larger(vectors(logits)[first + i], tops[i]);
    const Float4 top = larger(larger(tops[0], tops[1]), larger(tops[2], tops[3]));
    return std::max({top[0], top[1], top[2], top[3]});
  }

  int count_at_least(float lowest) const {
    Int4 counts = {};
    for (int i = 0; i < kPieceVectors; ++i) counts -= vectors(logits)[i] >= lowest;
    return counts[0] + counts[1] + counts[2] + counts[3];
  }

  // Copies the logits that lie strictly between two values, and returns their number.
  int copy_between(float low, float high, float* out) const {
    int count = 0;
    for (int first = 0; first < kPieceTokens; first += kLanes * kUnroll) {
      const Float4* const some = vectors(logits + first);
      Int4 any = {};
      for (int i = 0; i < kUnroll; ++i) any |= (some[i] > low) & (some[i] < high);
      if ((any[0] | any[1] | any[2] | any[3]) == 0) continue;
      // Without a branch: each is written, and only those that count are not overwritten.
      for (int i = first; i < first + kLanes * kUnroll; ++i) {
        out[count] = logits[i];
        count += (logits[i] > low) & (logits[i] < high);
      }
    }
    return count;
  }

  // Sets the weights, so that a token whose logit is `top` weighs 1.
  void weigh(const Kernels& kernels, float top, float temperature) {
    const Float4 lowest_power = broadcast(-80);
    const float factor = 1 / std::max(temperature, 1e-30f);
    for (int i = 0; i < kPieceVectors; ++i)
      vectors(weights)[i] = larger((vectors(logits)[i] - top) * factor, lowest_power);
    kernels.exponentials(weights, kPieceTokens);
  }

  // The total weight of its candidates. `first_token` is the piece's.
  float weight_ahead_of(Cutoff cutoff, int first_token) const {
    const float logit = cutoff.logit;
    const int ties = cutoff.token - first_token;  // the first so many of the piece count if they tie
    if (ties <= 0) return weight_where([=](Float4 some, int) { return some > logit; });
    if (ties >= kPieceTokens) return weight_where([=](Float4 some, int) { return some >= logit; });
    return weight_where([=](Float4 some, int first) {
      return (some > logit) | ((some == logit) & (Int4{0, 1, 2, 3} + first < ties));
    });
  }

  // mask_of(four logits, the index of the first) says which of them count.
  template <class MaskOf>
  float weight_where(MaskOf mask_of) const {
    Float4 sums[kUnroll] = {};
    for (int first = 0; first < kPieceVectors; first += kUnroll) {
      for (int i = 0; i < kUnroll; ++i) {
        const int at = first + i;
        sums[i] += Float4(Int4(vectors(weights)[at]) & mask_of(vectors(logits)[at], at * kLanes));
      }
    }
    const Float4 sum = (sums[0] + sums[1]) + (sums[2] + sums[3]);
    return (sum[0] + sum[1]) + (sum[2] + sum[3]);
  }
};

// One row of logits, as pieces, with the team that works on them.
class Vocabulary {
 public:
  Vocabulary(ExecutorPtr executor, const LightKnobs& knobs, int size)
      : size(size),
        pieces(size_t(ceil_div(size, kPieceTokens))),
        tops(pieces.size()),
        samples(pieces.size()),
        executor_(std::move(executor)),
        threads_(knobs.threads_for(size * kFloatBytes)) {}

  // Calls body(index) for each piece, in one dispatch.
  template <class Body>
  void for_each_piece(const Body& body) const {
    Dispatch dispatch(*executor_);
    append_loop(dispatch.program(), "sample", int(pieces.size()), threads_,
                [&body](int /*seat*/, int index) { body(index); });
    dispatch.run();
  }

  float logit_of(int token) const { return pieces[token / kPieceTokens].logits[token % kPieceTokens]; }

  const int size;
  std::vector<Piece> pieces;
  std::vector<float> tops;     // each piece's highest logit
  std::vector<float> samples;  // any one logit of each piece

 private:
  const ExecutorPtr executor_;
  const int threads_;
};

// Finds the k-th highest logit. It narrows two bounds until few logits lie between them, and selects among
// those.
class TopK {
 public:
  explicit TopK(const Vocabulary& vocabulary)
      : vocabulary_(vocabulary), between_(size_t(vocabulary.size)), counts_(vocabulary.pieces.size()) {}

  // Rank 1 is the highest.
  float logit_of_rank(int rank) {
    const Bounds bounds = bounds_of_rank(rank);
    const int found = collect_between(bounds.low, bounds.high);
    const int rank_among_them = rank - bounds.at_least_high;
    if (rank_among_them > found) return bounds.low;
    const auto end = between_.begin() + found;
    const auto wanted = end - rank_among_them;
    std::nth_element(between_.begin(), wanted, end);
    return *wanted;
  }

 private:
  // Two logits, and how many are at least as high as each.
  struct Bounds {
    float low = -kInfinity;
    float high = kInfinity;
    int at_least_low = 0;
    int at_least_high = 0;

    int count() const { return at_least_low - at_least_high; }
  };

  // Each round guesses the logit from a sample, and counts those that reach the guess.
  Bounds bounds_of_rank(int rank) {
    constexpr int kFewEnough = 400;
    constexpr int kInterpolations = 6;  // after so many rounds it bisects
    // The best logits of the pieces are a sample of the best logits.
    const bool is_near_top = rank <= int(vocabulary_.pieces.size());
    std::vector<float> sample = is_near_top ? vocabulary_.tops : vocabulary_.samples;
    // The part of the sample that lies between the bounds.
    auto first = sample.begin();
    auto end = sample.end();
    Bounds bounds = {.at_least_low = vocabulary_.size};
    for (int round = 0; first != end && bounds.count() > kFewEnough; ++round) {
      const int64_t size = end - first;
      int64_t above_guess = size * (rank - bounds.at_least_high) / bounds.count();
      if (round == 0 && is_near_top) above_guess = rank - 1;
      if (round >= kInterpolations) above_guess = size / 2;
      const auto guess = end - 1 - std::min(above_guess, size - 1);
      std::nth_element(first, guess, end);
      const float logit = *guess;
      const int count = count_at_least(logit);
      if (count >= rank) {
        bounds.low = logit;
        bounds.at_least_low = count;
        first = std::partition(guess, end, [=](float each) { return each == logit; });
      } else {
        bounds.high = logit;
        bounds.at_least_high = count;
        end = std::partition(first, guess, [=](float each) { return each < logit; });
      }
    }
    return bounds;
  }

  int count_at_least(float lowest) {
    vocabulary_.for_each_piece([&](int index) {
      const bool has_any = vocabulary_.tops[index] >= lowest;
      counts_[index] = has_any ? vocabulary_.pieces[index].count_at_least(lowest) : 0;
    });
    return std::accumulate(counts_.begin(), counts_.end(), 0);
  }

  // Fills `between_`, and returns how many it has.
  int collect_between(float low, float high) {
    std::atomic<int> found{0};
    vocabulary_.for_each_piece([&, low, high](int index) {
      if (vocabulary_.tops[index] <= low) return;
      float logits[kPieceTokens];
      const int count = vocabulary_.pieces[index].copy_between(low, high, logits);
      if (count == 0) return;
      const int start = found.fetch_add(count);
      std::copy_n(logits, count, between_.begin() + start);
    });
    return found;
  }

  const Vocabulary& vocabulary_;
  std::vector<float> between_;  // the logits between two bounds, in any order
  std::vector<int> counts_;     // for each piece
};

// The two highest scores so far. Of tokens that tie, the first to be entered leads.
struct Race {
  int leader = 0;
  double best = -kInfinity;
  double second = -kInfinity;

  void enter(int token, double score) {
    if (score > best) {
      second = best;
      best = score;
      leader = token;
    } else if (score > second) {
      second = score;
    }
  }
};

class TeamSampler final : public Sampler, Uncopyable {
 public:
  TeamSampler(ExecutorPtr executor, const LightKnobs& knobs, int vocabulary, const SamplerSettings& settings)
      : kernels_(*knobs.kernels),
        settings_(settings),
        vocabulary_(std::move(executor), knobs, vocabulary),
        top_k_(vocabulary_),
        offsets_(vocabulary_.pieces.size()),
        noise_(vocabulary_.pieces.size()),
        piece_weights_(vocabulary_.pieces.size()) {}

  void note(int token) override {
    vocabulary_.pieces.at(size_t(token / kPieceTokens)).is_seen[token % kPieceTokens] = 1;
  }

  void set_offset(int token, float offset) override {
    offsets_.at(size_t(token / kPieceTokens))[token % kPieceTokens] = offset;
  }

  int choose(const float* logits, int position) override {
    const int token = guess(logits, vocabulary_.size, position).token;
    note(token);
    return token;
  }

  Guess guess(const float* logits, int count, int position) override {
    const DefaultFloatMode mode;
    const int known = std::min(count, vocabulary_.size);
    vocabulary_.for_each_piece([&](int index) {
      load_piece(logits, known, index);
      if (settings_.temperature > 0) noise_[index] = PieceNoise(settings_.seed, position, index);
    });
    const int likeliest = likeliest_token();
    const float top = vocabulary_.tops[likeliest / kPieceTokens];
    if (!std::isfinite(top)) return {.token = likeliest};
    const Race race = draw_from_nucleus(likeliest, top);
    return {.token = race.leader, .margin = float(race.best - race.second)};
  }

 private:
  // Copies a piece's logits, and applies the penalty and the offsets. Only the first `known` tokens have any.
  void load_piece(const float* logits, int known, int index) {
    Piece& piece = vocabulary_.pieces[index];
    const int first = std::min(index * kPieceTokens, known);
    const int count = std::min(kPieceTokens, known - first);
    std::copy_n(logits + first, count, piece.logits);
    std::fill(piece.logits + count, piece.logits + kPieceTokens, -kInfinity);
    piece.penalize(settings_.repetition_penalty);
    for (const auto& [place, offset] : offsets_[index]) piece.logits[place] += offset;
    vocabulary_.tops[index] = piece.highest();
    const float sample = piece.logits[index * 97 % kPieceTokens];  // from no fixed column
    vocabulary_.samples[index] = std::isnan(sample) ? -kInfinity : sample;
  }

  int likeliest_token() const {
    const auto top = std::max_element(vocabulary_.tops.begin(), vocabulary_.tops.end());
    const int index = int(top - vocabulary_.tops.begin());
    const float* const logits = vocabulary_.pieces[index].logits;
    const int place = int(std::find(logits, logits + kPieceTokens, *top) - logits);
    const bool are_all_nan = place == kPieceTokens;
    return index * kPieceTokens + (are_all_nan ? 0 : place);
  }

  // The *nucleus* is the fewest tokens that have top_p of the weight. A token is in it if those ahead of it
  // have less. If it is not, then the nucleus lies among those, and the next draw is from them alone.
  // All draws have the same noise, so the result is the winner within the nucleus.
  Race draw_from_nucleus(int likeliest, float top) {
    Cutoff cutoff = {.logit = std::numeric_limits<float>::lowest(), .token = vocabulary_.size};
    Race race = draw(cutoff, likeliest);
    if (race.leader == likeliest) return race;  // no option rules that one out

    if (settings_.top_k < vocabulary_.size)
      cutoff.logit = std::max(top_k_.logit_of_rank(settings_.top_k), cutoff.logit);
    const bool has_nucleus = settings_.top_p < 1;
    const double nucleus_weight = has_nucleus ? settings_.top_p * weigh_and_sum_candidates(cutoff, top) : 0;
    if (settings_.log_min_p > kNoMinP)
      cutoff.logit = std::max(cutoff.logit, top + settings_.log_min_p * settings_.temperature);
    if (!cutoff.admits(vocabulary_.logit_of(race.leader), race.leader)) race = draw(cutoff, likeliest);

    while (has_nucleus && race.leader != likeliest) {
      cutoff = {.logit = vocabulary_.logit_of(race.leader), .token = race.leader};
      if (sum_candidates(cutoff) < nucleus_weight) break;
      race = draw(cutoff, likeliest);
    }
    return race;
  }

  // Notes the weight of each piece's candidates, and returns that of all of them.
  double sum_candidates(Cutoff cutoff) {
    vocabulary_.for_each_piece([&](int index) { sum_piece(index, cutoff); });
    return total_weight();
  }

  // The same, and in the same dispatch it first turns their logits into weights.
  double weigh_and_sum_candidates(Cutoff cutoff, float top) {
    vocabulary_.for_each_piece([&](int index) {
      if (may_have_candidates(index, cutoff))
        vocabulary_.pieces[index].weigh(kernels_, top, settings_.temperature);
      sum_piece(index, cutoff);
    });
    return total_weight();
  }

  bool may_have_candidates(int index, Cutoff cutoff) const { return vocabulary_.tops[index] >= cutoff.logit; }

  void sum_piece(int index, Cutoff cutoff) {
    const Piece& piece = vocabulary_.pieces[index];
    piece_weights_[index] =
        may_have_candidates(index, cutoff) ? piece.weight_ahead_of(cutoff, index * kPieceTokens) : 0;
  }

  double total_weight() const { return std::accumulate(piece_weights_.begin(), piece_weights_.end(), 0.0); }

  // Races the candidates with their noise. The likeliest token's piece goes first, and rules out most others.
  Race draw(Cutoff cutoff, int likeliest) const {
    const double top = vocabulary_.logit_of(likeliest);
    const int first_piece = likeliest / kPieceTokens;
    Race race;
    enter_piece(race, first_piece, cutoff, top);
    for (int index = 0; index < int(noise_.size()); ++index)
      if (index != first_piece) enter_piece(race, index, cutoff, top);
    return race;
  }

  // Scores count from `top`, so that even the least temperature can part tokens that tie.
  void enter_piece(Race& race, int index, Cutoff cutoff, double top) const {
    const double temperature = settings_.temperature;
    const double most_noise = temperature * noise_[index].highest();
    auto may_place = [&](float logit) { return logit - top + most_noise > race.second; };
    if (!may_have_candidates(index, cutoff) || !may_place(vocabulary_.tops[index])) return;
    const float* const logits = vocabulary_.pieces[index].logits;
    for (int place = 0; place < kPieceTokens; ++place) {
      const int token = index * kPieceTokens + place;
      if (!may_place(logits[place]) || !cutoff.admits(logits[place], token)) continue;
      const double noise = temperature > 0 ? temperature * noise_[index].of(place) : 0;
      race.enter(token, logits[place] - top + noise);
    }
  }

  const Kernels& kernels_;
  const SamplerSettings settings_;
  Vocabulary vocabulary_;
  TopK top_k_;
  std::vector<std::map<int, float>> offsets_;  // for each piece, by the token's place in it
  std::vector<PieceNoise> noise_;
  std::vector<float> piece_weights_;  // of each piece's candidates
};

}  // namespace

std::unique_ptr<Sampler> make_sampler(std::shared_ptr<Executor> executor, const LightKnobs& knobs,
                                      int vocabulary, const SamplerSettings& settings) {
  return std::make_unique<TeamSampler>(std::move(executor), knobs, vocabulary, settings);
}

}  // namespace intelgemm
