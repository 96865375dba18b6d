#include "decoder/guessing.h"

#include <algorithm>
#include <cmath>
#include <memory>
#include <numeric>
#include <utility>

namespace intelgemm {
namespace {

constexpr float kLargestMargin = 12;  // a wider one says no more, and a lone candidate's is infinite

// What one round takes.
struct Round {
  ForwardBatch batch = {};
  std::vector<size_t> drafts = {};  // the index of each continuation's
  std::vector<float> hidden = {};   // after the first round, a row for each continuation
};

class GuessLoop {
 public:
  GuessLoop(const Network& network, const std::vector<Draft>& drafts, Odds odds,
            const std::optional<HiddenStates>& hidden)
      : guesses(drafts.size()),
        network_(network),
        drafts_(drafts),
        odds_(odds),
        hidden_(hidden),
        chances_(drafts.size(), 1),
        logits_(new float[drafts.size() * size_t(network.vocabulary())]) {}

  // Returns whether all its logits are finite.
  bool run(Round& round, void (*between_passes)()) {
    Exchange exchange = network_.empty_exchange();
    if (hidden_) {
      exchange.inputs.at(hidden_->input) = round.hidden.empty() ? hidden_->rows : round.hidden.data();
      if (may_go_on(round)) {
        estimates_.resize(rows_of(round) * size_t(hidden_->width));
        exchange.outputs.at(hidden_->output) = estimates_.data();
      }
    }
    ForwardBatch batch = round.batch;
    batch.logits = logits_.get();
    batch.exchange = hidden_ ? &exchange : nullptr;
    return network_.run(batch, between_passes).empty();
  }

  // Makes the guesses of a round that has run, and returns the next round.
  Round conclude(const Round& round) {
    Round next;
    const float* logits = logits_.get();
    size_t end_row = 0;
    for (size_t index = 0; index < round.drafts.size(); ++index) {
      const Continuation& continuation = round.batch.continuations[index];
      end_row += continuation.tokens.size();
      if (continuation.logit_rows == 0) continue;
      const size_t draft = round.drafts[index];
      add_guess(draft, logits);
      logits += network_.vocabulary();
      if (goes_on(draft)) enter(next, draft, end_row - 1);
    }
    return next;
  }

  std::vector<std::vector<Guess>> guesses;

 private:
  static size_t rows_of(const Round& round) {
    size_t rows = 0;
    for (const Continuation& continuation : round.batch.continuations) rows += continuation.tokens.size();
    return rows;
  }

  bool may_go_on(const Round& round) const {
    auto has_room = [this](size_t draft) {
      return guesses[draft].size() + 1 < drafts_[draft].least_chances.size();
    };
    return std::any_of(round.drafts.begin(), round.drafts.end(), has_room);
  }

  void add_guess(size_t draft, const float* logits) {
    const int position = drafts_[draft].position + int(guesses[draft].size());
    Guess guess = drafts_[draft].sampler->guess(logits, network_.vocabulary(), position);
    guess.margin = std::min(guess.margin, kLargestMargin);
    guesses[draft].push_back(guess);
    chances_[draft] /= 1 + std::exp(-(odds_.slope * guess.margin + odds_.bias));
  }

  bool goes_on(size_t draft) const {
    const std::vector<float>& least = drafts_[draft].least_chances;
    const size_t made = guesses[draft].size();
    return made < least.size() && chances_[draft] >= least[made];
  }

  // `row` is the one that gave its last guess.
  void enter(Round& next, size_t draft, size_t row) const {
    next.drafts.push_back(draft);
    next.batch.continuations.push_back(
        {.cache = drafts_[draft].cache, .tokens = {guesses[draft].back().token}, .logit_rows = 1});
    if (!hidden_) return;
    const float* const estimate = estimates_.data() + row * size_t(hidden_->width);
    next.hidden.insert(next.hidden.end(), estimate, estimate + hidden_->width);
  }

  const Network& network_;
  const std::vector<Draft>& drafts_;
  const Odds odds_;
  const std::optional<HiddenStates>& hidden_;
  std::vector<float> chances_;  // that all of a draft's guesses so far are right
  const std::unique_ptr<float[]> logits_;
  std::vector<float> estimates_;  // of the hidden states, for each row of the latest round
};

}  // namespace

ForwardBatch first_round_of(const std::vector<Draft>& drafts) {
  ForwardBatch batch;
  for (const Draft& draft : drafts) {
    const int logit_rows = draft.least_chances.empty() ? 0 : 1;
    batch.continuations.push_back({.cache = draft.cache, .tokens = draft.tokens, .logit_rows = logit_rows});
  }
  return batch;
}

std::optional<std::vector<std::vector<Guess>>> guess(const Network& network, const std::vector<Draft>& drafts,
                                                     Odds odds, const std::optional<HiddenStates>& hidden,
                                                     void (*between_passes)()) {
  GuessLoop loop(network, drafts, odds, hidden);
  Round round = {.batch = first_round_of(drafts), .drafts = std::vector<size_t>(drafts.size())};
  std::iota(round.drafts.begin(), round.drafts.end(), 0);
  while (!round.drafts.empty()) {
    if (!loop.run(round, between_passes)) return std::nullopt;
    round = loop.conclude(round);
  }
  return std::move(loop.guesses);
}

}  // namespace intelgemm
