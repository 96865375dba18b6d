#include "decoder/sampler.h"

#include <cmath>
#include <cstring>
#include <limits>
#include <numeric>

#include "program/loop.h"

namespace intelgemm {
namespace {

// Every CPU has vectors of this width, so all of them sum in the same order.
typedef float Floats __attribute__((vector_size(16), may_alias));
typedef int32_t Ints __attribute__((vector_size(16)));
constexpr int kLanes = 4, kSums = 4;
constexpr float kInfinity = std::numeric_limits<float>::infinity();

const Floats* vectors(const float* values) { return reinterpret_cast<const Floats*>(values); }
Floats* vectors(float* values) { return reinterpret_cast<Floats*>(values); }
Floats larger(Floats a, Floats b) { return a > b ? a : b; }

}  // namespace

Sampler::Sampler(std::shared_ptr<Executor> executor, const LightKnobs& knobs, int vocabulary,
                 const SamplerSettings& settings)
    : executor_(std::move(executor)),
      knobs_(knobs),
      vocabulary_(vocabulary),
      settings_(settings),
      random_(settings.seed),
      pieces_(size_t(ceil_div(vocabulary, kPiece))),
      tops_(pieces_.size()),
      samples_(pieces_.size()),
      sums_(pieces_.size()),
      between_(size_t(vocabulary)),
      counts_(pieces_.size()) {
  std::fill_n(pieces_.back().logits, kPiece, -kInfinity);
}

void Sampler::note(int token) { pieces_.at(size_t(token / kPiece)).is_seen[token % kPiece] = 1; }

int Sampler::choose(const float* logits) {
  const DefaultFloatMode mode;
  for_each_piece([&](int piece) { take(logits, piece); });
  int token = likeliest();
  if (settings_.temperature > 0 && std::isfinite(tops_[size_t(token / kPiece)]))
    token = draw_from_nucleus(token);
  note(token);
  return token;
}

template <class Body>
void Sampler::for_each_piece(const Body& body) {
  Dispatch dispatch(*executor_);
  append_loop(dispatch.program(), "sample", int(pieces_.size()),
              knobs_.threads_for(vocabulary_ * int64_t(sizeof(float))),
              [&body](int, int piece) { body(piece); });
  dispatch.run();
}

void Sampler::take(const float* logits, int index) {
  Piece& piece = pieces_[size_t(index)];
  const int first = index * kPiece, count = std::min(kPiece, vocabulary_ - first);
  std::copy_n(logits + first, count, piece.logits);
  Floats* const values = vectors(piece.logits);
  const float penalty = settings_.repetition_penalty;
  if (penalty != 1 && std::memchr(piece.is_seen, 1, kPiece)) {
    std::copy_n(piece.is_seen, kPiece, piece.weights);
    for (int i = 0; i < kPiece / kLanes; ++i) {
      const Floats lowered = values[i] < 0 ? values[i] * penalty : values[i] / penalty;
      values[i] = vectors(piece.weights)[i] > 0 ? lowered : values[i];
    }
  }
  Floats tops[kSums];
  std::fill_n(tops, kSums, Floats{} - kInfinity);
  for (int at = 0; at < kPiece / kLanes; at += kSums) {
    for (int i = 0; i < kSums; ++i) tops[i] = larger(values[at + i], tops[i]);
  }
  const Floats top = larger(larger(tops[0], tops[1]), larger(tops[2], tops[3]));
  tops_[size_t(index)] = std::max({top[0], top[1], top[2], top[3]});
  samples_[size_t(index)] = std::max(-kInfinity, piece.logits[index * 97 % kPiece]);  // from no fixed column
}

int Sampler::likeliest() const {
  const auto top = std::max_element(tops_.begin(), tops_.end());
  const int piece = int(top - tops_.begin());
  const float* const logits = pieces_[size_t(piece)].logits;
  return piece * kPiece + int(std::find(logits, logits + kPiece, *top) - logits) % kPiece;
}

int Sampler::count_from(float lowest) {
  for_each_piece([&](int piece) {
    Ints counts = {};
    const Floats* const logits = vectors(pieces_[size_t(piece)].logits);
    if (tops_[size_t(piece)] >= lowest) {
      for (int i = 0; i < kPiece / kLanes; ++i) counts -= logits[i] >= lowest;
    }
    counts_[size_t(piece)] = counts[0] + counts[1] + counts[2] + counts[3];
  });
  return std::accumulate(counts_.begin(), counts_.end(), 0);
}

// Counting the logits from a few of their own values narrows the bounds, until few lie between them.
Sampler::Bounds Sampler::bounds_of_rank(int rank) {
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
float Sampler::logit_of_rank(int rank) {
  const Bounds bounds = bounds_of_rank(rank);
  std::atomic<int> found{0};
  for_each_piece([&, low = bounds.low, high = bounds.high](int index) {
    if (!(tops_[size_t(index)] > low)) return;
    const float* const logits = pieces_[size_t(index)].logits;
    float own[kPiece];
    int count = 0;
    for (int at = 0; at < kPiece; at += kLanes * kSums) {
      Ints any = {};
      for (int i = 0; i < kSums; ++i)
        any |= (vectors(logits + at)[i] > low) & (vectors(logits + at)[i] < high);
      if ((any[0] | any[1] | any[2] | any[3]) == 0) continue;
      for (int i = at; i < at + kLanes * kSums; ++i) {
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
void Sampler::weigh(int index, float top) {
  Piece& piece = pieces_[size_t(index)];
  const float factor = 1 / std::max(settings_.temperature, 1e-30f);
  for (int i = 0; i < kPiece / kLanes; ++i)
    vectors(piece.weights)[i] = larger((vectors(piece.logits)[i] - top) * factor, Floats{} - 80);
  knobs_.kernels->exponentials(piece.weights, kPiece);
}

float Sampler::weight_in(int index, Ahead ahead) const {
  if (tops_[size_t(index)] < ahead.logit) return 0;
  const Piece& piece = pieces_[size_t(index)];
  const Floats *const logits = vectors(piece.logits), *const weights = vectors(piece.weights);
  const int ties = ahead.token - index * kPiece;  // the first so many of the piece count if they tie
  Floats sums[kSums] = {};
  auto add_those = [&](auto&& counts) {
    for (int at = 0; at < kPiece / kLanes; at += kSums) {
      for (int i = 0; i < kSums; ++i)
        sums[i] += Floats(Ints(weights[at + i]) & counts(logits[at + i], at + i));
    }
  };
  if (ties <= 0) {
    add_those([&](Floats some, int) { return some > ahead.logit; });
  } else if (ties >= kPiece) {
    add_those([&](Floats some, int) { return some >= ahead.logit; });
  } else {
    add_those([&](Floats some, int at) {
      return (some > ahead.logit) | ((some == ahead.logit) & (Ints{0, 1, 2, 3} + at * kLanes < ties));
    });
  }
  const Floats sum = (sums[0] + sums[1]) + (sums[2] + sums[3]);
  return (sum[0] + sum[1]) + (sum[2] + sum[3]);
}

// `sums_` has the weights of the tokens that are ahead. What rounding leaves over goes to the last candidate.
int Sampler::draw(Ahead ahead, double total) {
  double left = double(random_() >> 11) * 0x1p-53 * total;
  int index = 0;
  for (int each = 0; each < int(sums_.size()) && left >= 0; ++each) {
    if (sums_[size_t(each)] > 0) left -= sums_[size_t(index = each)];
  }
  left += sums_[size_t(index)];
  const Piece& piece = pieces_[size_t(index)];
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
int Sampler::draw_from_nucleus(int likeliest) {
  const float top = tops_[size_t(likeliest / kPiece)], lowest = std::numeric_limits<float>::lowest();
  const bool has_top_k = settings_.top_k < vocabulary_;
  Ahead ahead{has_top_k ? std::max(logit_of_rank(settings_.top_k), lowest) : lowest, vocabulary_};
  auto total = [&] { return std::accumulate(sums_.begin(), sums_.end(), 0.0); };
  for_each_piece([&](int piece) {
    if (tops_[size_t(piece)] >= ahead.logit) weigh(piece, top);
    sums_[size_t(piece)] = weight_in(piece, ahead);
  });
  double weight = total();
  const double nucleus = settings_.top_p * weight;
  if (nucleus <= 1) return likeliest;
  if (settings_.log_min_p > -100) {
    ahead.logit = std::max(ahead.logit, top + settings_.log_min_p * settings_.temperature);
    for_each_piece([&](int piece) { sums_[size_t(piece)] = weight_in(piece, ahead); });
    weight = total();
  }
  for (;;) {
    const int token = draw(ahead, weight);
    if (settings_.top_p >= 1) return token;
    ahead = {pieces_[size_t(token / kPiece)].logits[token % kPiece], token};
    for_each_piece([&](int piece) { sums_[size_t(piece)] = weight_in(piece, ahead); });
    weight = total();
    if (weight < nucleus) return token;
  }
}

}  // namespace intelgemm
