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

struct Shape {
  int rows, ic, oc, panels;
  float outlier = 30;  // the factor of a few values
};

// All the rows make one block.
std::vector<float> multiply_a_prompt(const Format& format, const char* family, Shape shape) {
  const auto executor = test::make_executor(1);
  test::Random random(0);
  std::vector<int8_t> weights(size_t(shape.ic * shape.oc));
  for (int8_t& weight : weights) weight = int8_t(random.below(8) - 4);
  std::vector<int16_t> factors(weights.size(), 99);
  std::vector<float> x = random.floats(shape.rows * shape.ic, 0, 2);
  for (float& value : x) value *= random.below(100) == 0 ? shape.outlier : 1;
  const auto matrix = std::make_shared<Matrix>(format, shape.oc, shape.ic, nullptr,
                                               Placement{executor->config().node_ends, executor->homes()});
  matrix->pack({weights.data(), factors.data(), factors.data()}, x.data());
  Knobs knobs = test::random_knobs(random, kernels_named(family), 1)->for_rows(shape.rows);
  knobs.panels = shape.panels;
  knobs.depth = 512;
  knobs.span = 0;
  knobs.block_rows = shape.rows;
  const auto table =
      std::make_shared<KnobTable>(std::vector<KnobTable::Entry>{{.max_rows = 0, .knobs = knobs}});
  std::vector<float> y(size_t(shape.rows * shape.oc));
  void* outputs[] = {y.data()};
  Layer(executor, std::make_shared<Linear>(Rounding::int8_plus, std::vector<MatrixPtr>{matrix}, table))
      .run({.x = x.data(),
            .dtype = Dtype::float32,
            .rows = shape.rows,
            .outputs = outputs,
            .out_dtype = Dtype::float32,
            .routing = {}});
  return y;
}

// Several passes of the tiles walk each other's lists. The last may be short, and take more panels at once.
void require_the_portable_bits(const Format& format) {
  for (const Shape shape : {Shape{33, 640, 64, 4}, Shape{100, 576, 48, 3}, Shape{90, 64, 32, 2}}) {
    if (multiply_a_prompt(format, "amx", shape) != multiply_a_prompt(format, "portable", shape)) std::abort();
  }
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
      {"int8", &kInt8},
      {"levels", &levels_format(kFirstLevelsId)},
      {"groups", grouped_format(kFirstGroupedId, 32, /*has_offsets=*/true, /*is_exact=*/true)},
      {"small-groups", grouped_format(FormatId(kFirstGroupedId + 2), 16, false, /*is_exact=*/true)}};
  for (const auto& labelled : formats) {
    const std::string name = labelled.first;
    const Format& format = *labelled.second;
    if (!count(argv[1], "weights " + name, [&] { multiply_a_prompt(format, "amx", {64, 512, 32, 2, 1}); }))
      return 1;
    if (!count(argv[1], "compared " + name, [&] { require_the_portable_bits(format); })) return 1;
  }
  tcdrain(1);  // as a guest's first process, we end the machine by returning
}
