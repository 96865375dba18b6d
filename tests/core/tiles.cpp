// Counts the emulated instructions that AMX's kernels use for a prompt: its attention, or one layer.
//
//   tiles FILE   prints the emulator's counts, which pass through FILE, for each kind of attention
//                and of weights
#include <sys/wait.h>
#include <termios.h>
#include <unistd.h>

#include <fstream>
#include <iostream>
#include <string>

#include "network_case.h"
#include "runtime/cpu.h"

namespace {

using namespace intelgemm;

// The queries, keys and values all come straight from the embedding.
void attend_to_a_prompt(bool is_latent, int planes) {
  constexpr int kTokens = 128, kHeads = 2, kValue = 64;
  const int key = is_latent ? 2 * kValue : kValue, hidden = kHeads * key;
  const auto executor = test::make_executor(1);
  test::Random random(0);
  const Place x{1, 0, hidden}, attended{2, 0, kHeads * kValue};
  const std::vector<float> embedding = random.floats(hidden, 0, 3);
  const ConstView table{reinterpret_cast<const uint8_t*>(embedding.data()), 4 * hidden, 1, hidden,
                        Dtype::float32};
  AttentionSettings attention{};
  attention.planes = planes;
  attention.window = kMaxPositions;
  attention.scale = 1;
  attention.queries.pieces = {{x.buffer, 0, key, kHeads, key}};
  attention.keys.pieces = {{x.buffer, 0, key}};
  if (!is_latent) attention.values.pieces = {{x.buffer, key, kValue}};
  attention.out = {attended.buffer, 0, kValue, kHeads, kValue};

  const auto matrix = std::make_shared<Matrix>(kInt8, 1, attended.size, nullptr,
                                               Placement{executor->config().node_ends, executor->homes()});
  std::vector<int8_t> ones(size_t(attended.size), 1);
  matrix->pack({ones.data()}, embedding.data());
  const auto head = std::make_shared<Linear>(Rounding::int8, std::vector<MatrixPtr>{matrix},
                                             test::random_knobs(random, kPortable, 1));
  NetworkParts parts{};
  parts.steps = {
      std::make_shared<TokenEmbedding>(table, x), std::make_shared<Attention>(attention),
      std::make_shared<OpStep>(head, Formula{{attended}}, std::vector{Place{kLogitsBuffer, 0, 1}}, false)};
  parts.buffer_widths = {1, hidden, attended.size};
  parts.knobs = {&kernels_named("amx"), 1, 1};
  parts.pass_rows = kTokens;
  const Network network(executor, parts);
  const std::unique_ptr<Cache> cache = network.new_cache();
  float logit;
  if (!network.run({{{cache.get(), std::vector<int32_t>(kTokens), 1}}, &logit}, [] {}).empty()) std::abort();
}

// 64 rows times 512 x 32 weights.
void multiply_a_prompt(const Format& format) {
  constexpr int kRows = 64, kIc = 512, kOc = 32;
  const auto executor = test::make_executor(1);
  test::Random random(0);
  std::vector<int8_t> weights(kIc * kOc, 1);
  std::vector<int16_t> factors(kIc * kOc, 1);
  const std::vector<float> x = random.floats(kRows * kIc, 0, 2);
  const auto matrix = std::make_shared<Matrix>(format, kOc, kIc, nullptr,
                                               Placement{executor->config().node_ends, executor->homes()});
  matrix->pack({weights.data(), factors.data(), factors.data()}, x.data());
  Knobs knobs = test::random_knobs(random, kernels_named("amx"), 1)->for_rows(kRows);
  knobs.panels = 2;
  knobs.depth = 1024;
  knobs.span = 0;
  knobs.block_rows = kRows;
  const auto table =
      std::make_shared<KnobTable>(std::vector<KnobTable::Entry>{{.max_rows = 0, .knobs = knobs}});
  std::vector<float> y(kRows * kOc);
  void* outputs[] = {y.data()};
  Layer(executor, std::make_shared<Linear>(Rounding::int8_plus, std::vector<MatrixPtr>{matrix}, table))
      .run({.x = x.data(),
            .dtype = Dtype::float32,
            .rows = kRows,
            .outputs = outputs,
            .out_dtype = Dtype::float32,
            .routing = {}});
}

// Prints the counts of some work, each after the label. Returns whether it ran.
template <class Work>
bool count(const char* file, const std::string& label, Work&& work) {
  unlink(file);
  if (fork() == 0) {  // the emulator writes a process's counts as it ends
    setenv("XEON_EMULATOR_COUNTS", file, 1);
    assume_emulated_xeon();
    work();
    _exit(0);
  }
  int status = 0;
  if (wait(&status) < 0 || status != 0) return false;
  std::ifstream counts(file);
  for (std::string line; std::getline(counts, line);) std::cout << label << ' ' << line << std::endl;
  return true;
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 2) {
    std::cerr << "usage: tiles FILE\n";
    return 2;
  }
  for (const bool is_latent : {false, true}) {
    for (const int planes : {1, 2}) {
      const std::string label = (is_latent ? "latent " : "grouped ") + std::to_string(planes);
      if (!count(argv[1], label, [=] { attend_to_a_prompt(is_latent, planes); })) return 1;
    }
  }
  const std::pair<const char*, const Format*> formats[] = {
      {"weights int8", &kInt8},
      {"weights levels", &levels_format(kFirstLevelsId)},
      {"weights groups", grouped_format(kFirstGroupedId, 32, /*has_offsets=*/true, /*is_exact=*/true)},
      {"weights small-groups", grouped_format(FormatId(kFirstGroupedId + 2), 16, false, /*is_exact=*/true)}};
  for (const auto& labelled : formats) {
    if (!count(argv[1], labelled.first, [&] { multiply_a_prompt(*labelled.second); })) return 1;
  }
  tcdrain(1);  // as a guest's first process, we end the machine by returning
}
