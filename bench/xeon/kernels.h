// Kernels that do no arithmetic. Each touches the lines that the real one would, and takes its time.
#pragma once

#include "kernels/kernels.h"
#include "streams.h"

namespace xeon {

constexpr int64_t kFloat = sizeof(float);

// Counts the core as busy in this stage.
inline void note_work() {
  wait_for_loads();
  if (core->stage_seen == xeon_record_count) return;
  core->stage_seen = xeon_record_count;
  core->attended = 0;
  record->busy_seats += 1;
  record->first_weight += core->now - record->start - record->serial;
}

// Arithmetic on rows, during which the core reads no weights.
inline void prepare(double ns) {
  if (!is_active) return;
  wait_for_loads();
  core->now += ns;
  record->prepare += ns;
}

inline void note_attending(double ns) {
  core->attended += ns;
  record->longest_attend = larger(record->longest_attend, core->attended);
}

inline float amax(const void* x, Dtype dtype, int64_t count) {
  core->is_row_rotated = core->has_rotated;
  core->has_rotated = false;
  read(x, count * size_of(dtype));
  return 100;  // times the mean, so that `quantize` sees the row's reach in its factor
}

inline float sum_of_magnitudes(const float*, int count) { return float(count); }

// The list's entries for each value. They were counted in SmolLM2-135M, for a reach of 4 and of 6.
inline double outliers_at(double reach, bool is_rotated) {
  const double at_four = is_rotated ? 5.8 : 18.6;
  const double at_six = is_rotated ? 0.6 : 8.8;
  return at_four * __builtin_pow(at_six / at_four, (reach - 4) / 2) / 1024;
}

// It tells `encode` of the row's outliers through the first word of the high bytes.
inline void quantize(const void*, Dtype, int count, float factor, Second second, int8_t*, int8_t* high) {
  *reinterpret_cast<float*>(high) = float(outliers_at(127 / factor, core->is_row_rotated));
  const double plain = xeon_costs.quantize * (second == Second::residual ? 1 : 0.6);
  const int planes = second == Second::residual ? 2 : 1;
  prepare(count * ((second == Second::high ? xeon_costs.outliers : plain) - planes * xeon_costs.encode));
}

inline void rotate(float*, int count) {
  core->has_rotated = true;
  prepare(count * xeon_costs.rotate);
}

// A row's list, as in kernels/lists.h. Its first word holds its entries for each value.
struct List {
  const uint8_t* row;
  int lines;

  float& density() const { return *reinterpret_cast<float*>(const_cast<uint8_t*>(row) + lines * kLine); }
  // These call touch(start, bytes) for a part of the list of some inputs.
  template <class Touch>
  void counts(int64_t first, int64_t count, Touch&& touch) const {
    touch(row + lines * kLine + first / kLine * 4, count / kLine * 4 + 4);
  }
  template <class Touch>
  void entries(int64_t first, int64_t count, Touch&& touch) const {
    touch(row + 2 * lines * kLine + int64_t(first * density()) * 8, int64_t(count * density() + 0.5) * 8);
  }
};

inline int32_t encode(const Encode& e) {
  if (e.high) request_range(e.high, e.count, false);
  read(e.q, e.count);
  if (e.high) read(e.high, e.count);
  write(e.row + e.first, e.count);
  prepare(e.count * xeon_costs.encode);
  if (!e.high) return 0;
  const List list{.row = e.row, .lines = e.lines};
  list.density() = *reinterpret_cast<const float*>(e.high);
  list.counts(e.first, e.count, write);
  list.entries(e.first, e.count, write);
  return 0;
}

inline List list_of(const Dot& d, int row) {
  return {.row = d.x + row * d.x_stride - d.first_quad * kQuadInputs, .lines = d.x_lines};
}

inline void prefetch_lists(const Dot& d) {
  const int first = d.first_quad * kQuadInputs;
  const int inputs = d.quads * kQuadInputs;
  auto ask_for = [](const void* start, int64_t bytes) { request_range(start, bytes, false); };
  for (int row = 0; row < d.rows; ++row) list_of(d, row).counts(first, inputs, ask_for);
  for (int row = 0; row < d.rows; ++row) {
    list_of(d, row).counts(first, inputs, read);
    list_of(d, row).entries(first, inputs, ask_for);
    core->now += xeon_costs.list_row;
  }
}

// The vectors walk the lists between the steps of the tiles if those take several passes, or else afterwards.
template <bool IsAmx>
void walk_lists(const Dot& d) {
  const int first = d.first_quad * kQuadInputs;
  const int inputs = d.quads * kQuadInputs;
  const int beside_tiles = IsAmx && d.rows > 2 * kAmxRows ? d.rows : 0;
  double ns = -beside_tiles * xeon_costs.hidden_list * inputs / 1024 * d.panels / 2;
  for (int row = 0; row < d.rows; ++row) {
    const List list = list_of(d, row);
    list.counts(first, inputs, read);
    list.entries(first, inputs, read);
    ns += xeon_costs.list_row * ceil_div(d.panels, kBundlePanels);
    ns += xeon_costs.list_entry * inputs * list.density() * d.panels / 2;
  }
  if (d.format->arithmetic != Arithmetic::groups) core->now += larger(ns, 0);
}

template <bool IsAmx>
double ns_a_weight(int rows) {
  return IsAmx ? round_up(rows, kAmxRows) / xeon_costs.amx_products : rows / xeon_costs.products;
}

// With the unpacking of a format of few bits. The tiles take no groups that are summed in floats.
template <bool IsAmx>
double ns_a_weight(int rows, Arithmetic arithmetic) {
  if (arithmetic == Arithmetic::int8) return ns_a_weight<IsAmx>(rows);
  if (arithmetic == Arithmetic::groups) return rows / xeon_costs.float_group_products;
  const double unpacking = IsAmx ? xeon_costs.amx_unpacking_rows / xeon_costs.amx_products
                                 : xeon_costs.unpacking_rows / xeon_costs.products;
  const double with_groups = IsAmx ? xeon_costs.amx_with_groups : xeon_costs.with_groups;
  return (ns_a_weight<IsAmx>(rows) + unpacking) / (arithmetic == Arithmetic::levels ? 1 : with_groups);
}

// It goes through the inputs in pieces, so that the rows arrive beside the weights.
template <bool IsAmx>
void dot(const Dot& d) {
  constexpr int kPieceQuads = 256;
  if (!is_active) return;
  note_work();
  const int fold = d.panels == 1 && d.fold > 1 ? d.fold : 1;
  const int streams = fold * d.panels;
  const int64_t bytes = d.format->bytes_of(d.quads);
  const int64_t length = bytes / fold;
  const int64_t inputs = d.quads * kQuadInputs;
  const int64_t pieces = ceil_div(d.quads, kPieceQuads);
  const double ns = ns_a_weight<IsAmx>(d.rows, d.format->arithmetic);
  const double ns_a_byte = larger(1 / xeon_costs.l2_gbps, ns * double(inputs * kPanelWidth) / double(bytes));
  record->weights += double(bytes * d.panels);
  record->products += double(inputs * kPanelWidth * d.panels * d.rows);
  if (IsAmx && d.has_outliers && d.are_rows_new) prefetch_lists(d);
  for (int piece = 0; piece < pieces; ++piece) {
    const double start = core->now;
    double rows_done = 0;
    for (int row = 0; row < d.rows; ++row) {
      for (int64_t at = inputs * piece / pieces; at < inputs * (piece + 1) / pieces; at += kLine)
        rows_done = larger(rows_done, request(Address(d.x + row * d.x_stride + at) / kLine, false));
    }
    const int64_t from = length * piece / pieces;
    const int64_t size = length * (piece + 1) / pieces - from;
    const double spent = (core->now - start) / double(size * streams);
    stream(d.weights + from, streams, fold > 1 ? length : d.panel_step, size, larger(0, ns_a_byte - spent),
           false);
    stall_until(rows_done);
  }
  if (d.has_outliers) walk_lists<IsAmx>(d);
}

// Its outputs are random, so that routers choose evenly.
inline void finish(const Finish& f) {
  constexpr double kPanelNs = 5;
  static uint32_t random = 1;
  for (int row = 0; row < f.rows; ++row) {
    for (int panel = 0; panel < f.panels; ++panel) {
      float* const out = reinterpret_cast<float*>(f.out + row * f.out_stride + panel * f.out_step);
      const int width = panel + 1 < f.panels ? kPanelWidth : f.last_width;
      for (int i = 0; i < width; ++i) {
        random = random * 1664525 + 1013904223;
        out[i] = float(random >> 8) * 0x1p-23f - 1;
      }
      write(out, width * kFloat);
      if (is_active) core->now += kPanelNs;
    }
  }
}

inline void gate(const float* gates, const float* up, int count, Gating, float* out) {
  constexpr int kPiece = 4096;
  const double start = core->now;
  for (int at = 0; at < count; at += kPiece) {
    const int64_t bytes = kFloat * (count - at < kPiece ? count - at : kPiece);
    read(gates + at, bytes);
    read(up + at, bytes);
    write(out + at, bytes);
  }
  prepare(larger(0, count * xeon_costs.gate - (core->now - start)));  // it runs beside the misses
}

inline void mix(const Term* terms, int count, int64_t begin, int64_t end, Dtype, void* out) {
  if (is_on_own_stack(Address(out))) {  // a router's logits, which must be there for it to choose
    for (int64_t at = begin; at < end; ++at) static_cast<float*>(out)[at] = terms[0].values[at];
  }
  if (!is_active) return;
  note_work();
  read(terms, count * int64_t(sizeof(Term)));
  for (int i = 0; i < count; ++i) {
    for (int64_t at = begin; at < end; at += kLineFloats) {
      const double done = request(Address(terms[i].values + at) / kLine, false);
      core->loads_done = larger(core->loads_done, done);
    }
  }
  prepare(double(end - begin) * count / 32);
  write(static_cast<float*>(out) + begin, (end - begin) * kFloat);
}

inline void norm(const float* x, const float* weights, int count, float, float* out) {
  read(x, count * kFloat);
  read(weights, count * kFloat);
  write(out, count * kFloat);
  prepare(count * xeon_costs.norm);
}

// The results rise and are positive, which is all that routing needs.
inline void exponentials(float* x, int count) {
  for (int i = 0; i < count; ++i) x[i] = 1 + x[i] * 0.25f;
  prepare(count * 0.25);
}

inline void convolve(const float* inputs, const float* weights, int taps, int channels, float* out) {
  note_work();
  request_range(weights, taps * channels * kFloat, false);
  read(inputs, taps * channels * kFloat);
  read(weights, taps * channels * kFloat);
  write(out, channels * kFloat);
  prepare(channels * xeon_costs.convolve);
}

// The misses that it asks for at the start run beside its arithmetic.
class Overlapped {
 public:
  void touch(const void* start, int64_t floats, bool writes) {
    done_ = larger(done_, request_range(start, floats * kFloat, writes));
  }
  void finish(double products) {
    prepare(larger(0, products * xeon_costs.delta_product - (core->now - start_)));
    stall_until(done_);
  }

 private:
  const double start_ = core->now;
  double done_ = 0;
};

// A lone token is limited by the latency of its two chains, and not by the arithmetic.
inline double paid_tokens(const DeltaTokens& tokens) { return tokens.count + tokens.count % 4 * 3; }

inline void compare_keys(const DeltaTokens& tokens, float* keys) {
  const int slots = int(round_up(tokens.first_slot + tokens.count, kLineFloats));
  const int first_written = tokens.first_slot / kLineFloats * kLineFloats;
  Overlapped work;
  for (int i = 0; i < tokens.key_size; ++i) {
    work.touch(keys + i * kBlockKeys, first_written, false);
    work.touch(keys + i * kBlockKeys + first_written, slots - first_written, true);
  }
  for (int token = 0; token < tokens.count; ++token)
    work.touch(&tokens.weights_of(token), 2 * kBlockKeys, true);
  const double mean_slots = (first_written + kLineFloats + slots) / 2.0;
  const double transposing = kLineFloats;  // a scalar store takes as long as a vector of products
  work.finish(paid_tokens(tokens) * tokens.key_size * (2 * mean_slots + transposing));
}

inline void decay(const float* log_decays, int slot, const DeltaWeights&, DeltaWeights& out) {
  read(log_decays, (slot + 1) * kFloat);
  write(&out, sizeof out);
  prepare((round_up(slot + 1, kLineFloats) + kLineFloats) * xeon_costs.gate);
}

inline void recur(const DeltaTokens& tokens, float* slice, int64_t) {
  note_work();
  Overlapped work;
  const int old_floats = (tokens.key_size + tokens.first_slot) * kLineFloats;
  work.touch(slice, old_floats, false);
  work.touch(slice + old_floats, tokens.count * kLineFloats, true);
  for (int token = 0; token < tokens.count; ++token) {
    const DeltaWeights& weights = tokens.weights_of(token);
    work.touch(tokens.q + token * tokens.stride, tokens.key_size, false);
    work.touch(tokens.k + token * tokens.stride, tokens.key_size, false);
    work.touch(tokens.v + token * tokens.stride, kLineFloats, true);
    for (const float* each : weights.of_updates) work.touch(each, tokens.first_slot + token + 1, false);
    work.touch(&weights.strength, 1, false);
  }
  work.finish(paid_tokens(tokens) * 2 * kLineFloats *
              (tokens.key_size + tokens.first_slot + tokens.count / 2.0));
}

inline void fold(const float* before, const float* keys, const DeltaWeights& left, int key_size,
                 float* after) {
  note_work();
  Overlapped work;
  work.touch(&left, sizeof left / kFloat, false);
  work.touch(before, (key_size + kBlockKeys) * kLineFloats, false);
  work.touch(keys, key_size * kBlockKeys, false);
  work.touch(after, key_size * kLineFloats, true);
  work.finish(key_size * kBlockKeys * kLineFloats);
}

inline void widen(const void*, Dtype, int count, float* out) {
  write(out, count * kFloat);
  prepare(count * 0.5);
}

inline void turn(float*, const float* turns, int pairs) {
  read(turns, 2 * pairs * kFloat);
  prepare(15);
}

inline float quantize_head(float*, int size, int, int8_t*) {
  prepare(size * xeon_costs.quantize_head);
  return 1;
}

inline void keys_to_values(const uint8_t* keys, int size, uint8_t* values) {
  if (!is_active) return;
  note_work();
  const int64_t bytes = int64_t(size) * kBlockKeys;
  stream(keys, 1, 0, bytes, xeon_costs.repack, true);
  write(values, bytes);
  note_attending(double(bytes) * xeon_costs.repack);
}

inline void clear(float* states, int count, int value_size) {
  write(states, count * (value_size + kStateExtra) * kFloat);
  prepare(count * value_size * 0.03);
}

// The next block arrives beside the arithmetic on this one. The floats wait for the integer products.
template <bool IsAmx>
void attend(const Attend& a) {
  if (!is_active || a.positions[a.count - 1] < a.first_key) return;
  note_work();
  const uint8_t* const block = a.keys[0].bytes;
  const int64_t bytes = reinterpret_cast<const uint8_t*>(a.scales + 2 * kBlockKeys) - block;
  int channels = a.values.size;
  for (int part = 0; part < a.parts; ++part) {
    channels += a.keys[part].size;
    read(a.queries[part].x, a.count * a.planes * a.queries[part].stride);
  }
  const double ns_a_byte = larger(1 / xeon_costs.l2_gbps, ns_a_weight<IsAmx>(a.count));
  const double integers = (2 * a.planes - 1) * channels * kBlockKeys * ns_a_byte;
  const double floats =
      xeon_costs.softmax + (a.parts - 1) * xeon_costs.second_part + a.values.size * xeon_costs.add_value;
  const double ns = integers + a.count * floats;
  stream(block, 1, 0, bytes, 0, true);
  if (a.parts > 1) read(a.values.bytes, a.planes * a.values.size * kBlockKeys);
  write(a.states, a.count * (a.values.size + kStateExtra) * kFloat);
  stream(block + a.ahead, 1, 0, bytes, ns / double(bytes), true);
  note_attending(ns);
}

inline void merge(const float* states, int count, int value_size, float*) {
  if (!is_active) return;
  note_work();
  read(states, count * (value_size + kStateExtra) * kFloat);
  prepare(count * (20 + value_size * 0.04));
}

inline void conclude(float*, int value_size, int count, float* out) {
  write(out, count * kFloat);
  prepare(30 + value_size * xeon_costs.rotate);
}

template <bool IsAmx>
constexpr Kernels kernels() {
  constexpr double kConfigureNs = IsAmx ? 75 : 0;
  Kernels table{};
  table.limits = IsAmx ? kAmxLimits : kAvx512Limits;
  table.amax = amax;
  table.sum_of_magnitudes = sum_of_magnitudes;
  table.quantize = quantize;
  table.rotate = rotate;
  for (FormatKernels& format : table.multiplies)
    format = {
        .encoded_size = 1, .size_with_outliers = 4, .encode = encode, .dot = dot<IsAmx>, .finish = finish};
  table.gate = gate;
  table.mix = mix;
  table.norm = norm;
  table.exponentials = exponentials;
  table.widen = widen;
  table.attention = {.turn = turn,
                     .quantize = quantize_head,
                     .keys_to_values = keys_to_values,
                     .clear = clear,
                     .attend = attend<IsAmx>,
                     .merge = merge,
                     .conclude = conclude};
  table.delta = {
      .convolve = convolve, .compare_keys = compare_keys, .decay = decay, .recur = recur, .fold = fold};
  table.enter = [](int, ThreadState&) { prepare(kConfigureNs); };
  table.leave = [](const ThreadState&) { prepare(kConfigureNs); };
  return table;
}

}  // namespace xeon
