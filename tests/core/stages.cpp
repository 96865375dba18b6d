// Long programs, in one dispatch each.
//
//   stages CASE THREADS   exits with 0 if the case holds, and otherwise says what did not
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstring>
#include <deque>
#include <map>
#include <string>
#include <thread>
#include <vector>

#include "cases.h"
#include "runtime/chores.h"
#include "runtime/pages.h"
#include "runtime/waiting.h"

namespace {

using namespace intelgemm;

#if !defined(INTELGEMM_ASSERTS)
#error "these cases are assertions"
#endif

template <class Body>
struct Doing final : Task {
  explicit Doing(Body work) : body(work) {}
  void run(int, Claim& claim) const override {
    do {
      body(claim);
    } while (claim.next());
  }
  const char* name() const override { return "test"; }
  Body body;
};

template <class Body>
void append(Program& program, int shares, Body body, Lookahead* weights = nullptr) {
  program.append({.task = &program.make<Doing<Body>>(body), .shares = shares, .chunks = 1}, weights);
}

// 120 multiplies in a row. After the 60th, its result chooses one of four ops to go in between.
// The same ops called one at a time, as layers, must give the same bits.
void chosen_by_an_earlier_stage(const std::shared_ptr<Executor>& executor, int threads) {
  constexpr int kWidth = 80;
  constexpr int kRows = 3;
  constexpr int kLength = 120;
  constexpr int kChoices = 4;
  test::Random random(1);
  std::vector<OpPtr> ops;
  for (int i = 0; i < kLength + kChoices; ++i) {
    std::vector<int8_t> values(kWidth * kWidth);
    for (int8_t& value : values) value = int8_t(random.below(256));
    const std::vector<float> scale(kWidth, 1 / 660.0f);  // which keeps the rows' size
    const auto matrix = std::make_shared<Matrix>(kInt8, kWidth, kWidth, nullptr,
                                                 Placement{executor->config().node_ends, executor->homes()});
    matrix->pack({values.data()}, scale.data());
    ops.push_back(std::make_shared<Linear>(Rounding::int8, std::vector<MatrixPtr>{matrix},
                                           test::random_knobs(random, kPortable, threads)));
  }
  auto choose = [](const void* x) {
    const float* values = static_cast<const float*>(x);
    return size_t(kLength + (std::max_element(values, values + kChoices) - values));
  };

  std::map<size_t, int> choices;
  for (int trial = 0; trial < 12; ++trial) {
    const std::vector<float> first = random.floats(kRows * kWidth, 0, 3);
    std::vector<float> wanted = first;
    std::vector<float> next = first;
    auto call = [&](size_t op) {
      void* out = next.data();
      Layer(executor, ops[op])
          .run({.x = wanted.data(),
                .dtype = Dtype::float32,
                .rows = kRows,
                .outputs = &out,
                .out_dtype = Dtype::float32});
      wanted = next;
    };
    for (size_t i = 0; i < kLength; ++i) {
      if (i == kLength / 2) {
        const size_t chosen = choose(wanted.data());
        ++choices[chosen];
        call(chosen);
      }
      call(i);
    }

    Dispatch dispatch(*executor);
    Program& program = dispatch.program();
    // Each result is the middle of wider rows, so the views are strided.
    auto fresh = [&] { return program.floats(kRows, 3 * kWidth).column_range(kWidth, kWidth); };
    View x = fresh();
    for (int row = 0; row < kRows; ++row) std::memcpy(x.at(row), &first[size_t(row) * kWidth], 4 * kWidth);
    for (size_t i = 0; i < kLength; ++i) {
      if (i == kLength / 2) {
        const Output out = fresh();
        program.append_later([&, x, out](Program& later) {
          ops[choose(x.data)]->append(later, Rows(x.read_only()), &out, {});
        });
        x = out;
      }
      const Output out = fresh();
      ops[i]->append(program, Rows(x.read_only()), &out, {});
      x = out;
    }
    dispatch.run();
    INTELGEMM_ASSERT(wanted[0] != 0 && wanted[0] == wanted[0]);
    for (int row = 0; row < kRows; ++row)
      INTELGEMM_ASSERT(std::memcmp(x.at(row), &wanted[size_t(row) * kWidth], 4 * kWidth) == 0);
  }
  INTELGEMM_ASSERT(choices.size() > 1);
  executor->forget();  // a late thread may still be loading
}

bool is_touched(const Pages& pages) {
  std::vector<unsigned char> resident(pages.size() / kPage);
  INTELGEMM_ASSERT(mincore(pages.data(), pages.size(), resident.data()) == 0);
  return std::any_of(resident.begin(), resident.end(), [](unsigned char state) { return state & 1; });
}

void wait_until_touched(const Pages& pages) {
  constexpr int64_t kTimeoutNs = 30'000'000'000;
  const int64_t start = now_ns();
  while (!is_touched(pages)) {
    INTELGEMM_ASSERT(now_ns() - start < kTimeoutNs);
    usleep(100);
  }
}

// A stage's weights, which all the threads share. No stage reads them, so only look-ahead can touch them.
struct UnreadWeights : Uncopyable {
  UnreadWeights(size_t bytes, int threads)
      : pages(bytes, /*huge=*/false),
        span{.address = uintptr_t(pages.data()),
             .lines = uint32_t(bytes / kLine),
             .first_share = 0,
             .end_share = uint16_t(threads)},
        lookahead{.shares = threads, .count = 1, .spans = &span} {}

  Pages pages;
  Span span;
  Lookahead lookahead;
};

// In each stage, one thread waits until the next weights have been touched. Those fill the threads' caches,
// so no later ones are.
void loads_the_next_stage(const std::shared_ptr<Executor>& executor, int threads) {
  constexpr int kLast = 4;
  std::deque<UnreadWeights> weights;
  for (int stage = 0; stage <= kLast; ++stage) weights.emplace_back(threads * kHugePage, threads);
  std::atomic<int> waited_in{-1};
  {
    Dispatch dispatch(*executor);
    for (int stage = 0; stage <= kLast; ++stage) {
      auto check = [&, stage](Claim&) {
        if (stage + 2 <= kLast) INTELGEMM_ASSERT(!is_touched(weights[stage + 2].pages));
        if (stage == kLast) return;
        const bool is_first_thread = waited_in.exchange(stage) != stage;
        if (is_first_thread) wait_until_touched(weights[stage + 1].pages);
      };
      append(dispatch.program(), threads, check, &weights[stage].lookahead);
    }
    dispatch.run();
  }
  executor->forget();  // a late thread may still be loading
  INTELGEMM_ASSERT(!is_touched(weights[0].pages) && is_touched(weights[kLast].pages));
}

// Small weights are loaded several stages ahead, up to a stage whose own weights would push them out.
void loads_several_stages(const std::shared_ptr<Executor>& executor, int threads) {
  constexpr int kStages = 6;
  constexpr int kLarge = 3;
  std::deque<UnreadWeights> weights;
  for (int stage = 0; stage < kStages; ++stage) weights.emplace_back(64 << 10, threads);
  weights[kLarge].lookahead.unknown = 1 << 20;
  std::atomic<bool> is_waiting{false};
  auto check = [&](Claim&) {
    if (is_waiting.exchange(true)) return;
    wait_until_touched(weights[kLarge].pages);
    usleep(50'000);
    INTELGEMM_ASSERT(is_touched(weights[1].pages) && is_touched(weights[2].pages));
    INTELGEMM_ASSERT(!is_touched(weights[kLarge + 1].pages));
  };
  {
    Dispatch dispatch(*executor);
    for (UnreadWeights& of_stage : weights) append(dispatch.program(), threads, check, &of_stage.lookahead);
    dispatch.run();
  }
  executor->forget();
}

// Each chore is done once, before any thread goes on, whether or not some thread is eager.
void does_each_chore_once(const std::shared_ptr<Executor>& executor, int threads) {
  static Chores chores;
  for (int round = 0; round < 300; ++round) {
    std::vector<int> done(size_t(1 + round % 7));
    Dispatch dispatch(*executor);
    append(dispatch.program(), threads, [&](Claim& claim) {
      chores.complete(claim, int(done.size()), claim.share() < round % 3,
                      [&](int index) { ++done[size_t(index)]; });
      INTELGEMM_ASSERT(std::count(done.begin(), done.end(), 1) == int(done.size()));
    });
    dispatch.run();
  }
}

void notices_a_rest_that_is_none(const std::shared_ptr<Executor>&, int) {
  int calls = 0;
  INTELGEMM_ASSERT(really_rests([&] {
    if (++calls % 5 > 0) usleep(10);
  }));
  INTELGEMM_ASSERT(!really_rests([&] {
    if (++calls % 5 == 0) usleep(10);
  }));
}

// What a late description throws reaches the caller, and the team still works.
void survives_a_failed_description(const std::shared_ptr<Executor>& executor, int threads) {
  std::atomic<int> done{0};
  for (int round = 1; round <= 2; ++round) {
    Dispatch dispatch(*executor);
    append(dispatch.program(), threads, [&](Claim&) { ++done; });
    dispatch.program().append_later([](Program&) { throw std::bad_alloc(); });
    append(dispatch.program(), threads, [&](Claim&) { done += 1000; });
    try {
      dispatch.run();
      INTELGEMM_ASSERT(false);
    } catch (const std::bad_alloc&) {
      INTELGEMM_ASSERT(done == round * threads);
    }
  }
}

// An OpenMP runtime whose other thread always arrives long before the leader.
namespace late_leader {

thread_local int number = 0;

void parallel(void (*body)(void*), void* data, unsigned /*threads*/, unsigned /*flags*/) {
  std::thread other([=] {
    number = 1;
    body(data);
  });
  usleep(50'000);
  body(data);
  other.join();
}
int thread_number() { return number; }
int thread_count() { return 2; }

}  // namespace late_leader

// A stage of one share between two parallel regions must not make that thread leave the second at once.
void keeps_early_openmp_threads(const std::shared_ptr<Executor>& /*native*/, int /*threads*/) {
  using namespace late_leader;
  TeamConfig config = test::make_executor(2)->config();
  config.openmp = OpenMp(
      {uintptr_t(&parallel), uintptr_t(&thread_number), uintptr_t(&thread_count), uintptr_t(&thread_count)});
  Executor executor(config, std::vector<Home>(1), /*lookahead=*/false);
  for (int turn = 0; turn < 3; ++turn) {
    std::atomic<bool> has_helped{false};
    Dispatch dispatch(executor);
    append(dispatch.program(), 1, [](Claim&) {});
    auto wait_for_help = [&](Claim&) {
      if (number == 1) has_helped = true;
      for (int waits = 0; waits < 10'000 && !has_helped; ++waits) usleep(1000);
    };
    const Doing task(wait_for_help);
    // So large that it gets a region even if the two threads share a CPU.
    dispatch.program().append({.task = &task, .shares = 2, .chunks = 1, .products = int64_t(1) << 50});
    dispatch.run();
    INTELGEMM_ASSERT(has_helped);
  }
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 3) {
    std::fputs("usage: stages CASE THREADS\n", stderr);
    return 2;
  }
  const std::map<std::string, decltype(&loads_the_next_stage)> cases = {
      {"chosen_by_an_earlier_stage", chosen_by_an_earlier_stage},
      {"loads_the_next_stage", loads_the_next_stage},
      {"loads_several_stages", loads_several_stages},
      {"does_each_chore_once", does_each_chore_once},
      {"notices_a_rest_that_is_none", notices_a_rest_that_is_none},
      {"keeps_early_openmp_threads", keeps_early_openmp_threads},
      {"survives_a_failed_description", survives_a_failed_description}};
  const int threads = std::atoi(argv[2]);
  cases.at(argv[1])(test::make_executor(threads), threads);
}
