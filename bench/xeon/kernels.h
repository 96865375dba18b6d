// Kernels that do no arithmetic. Each touches the lines that the real one would, and takes its time.
#pragma once

#include "kernels/kernels.h"
#include "streams.h"

namespace xeon {

constexpr int64_t kFloat = sizeof(float), kHalf = sizeof(uint16_t);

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
  read(x, count * size_of(dtype));
  return 1;
}

inline void quantize(const void*, Dtype, int count, float, int8_t*, int8_t* residual) {
  prepare(count * xeon_costs.quantize * (residual ? 1 : 0.6));
}

inline int32_t encode(const int8_t*, int first, int count, uint8_t* row, int) {
  write(row + first, count);
  return 0;
}

// It goes through the inputs in pieces, so that the rows arrive beside the weights.
template <bool IsAmx>
void dot(const Dot& d) {
  constexpr int kPieceQuads = 256;
  if (!is_active) return;
  note_work();
  const double multiplying =
      IsAmx ? round_up(d.rows, kAmxRows) / xeon_costs.amx_products : d.rows / xeon_costs.products;
  const double ns_a_byte = larger(1 / xeon_costs.l2_gbps, multiplying);
  const int fold = d.panels == 1 && d.fold > 1 ? d.fold : 1, streams = fold * d.panels;
  const int64_t bytes = d.format->bytes_of(d.quads), length = bytes / fold;
  const int64_t inputs = d.quads * kQuadInputs, pieces = ceil_div(d.quads, kPieceQuads);
  record->weights += double(bytes * d.panels);
  for (int piece = 0; piece < pieces; ++piece) {
    const double start = core->now;
    double rows_done = 0;
    for (int row = 0; row < d.rows; ++row) {
      for (int64_t at = inputs * piece / pieces; at < inputs * (piece + 1) / pieces; at += kLine)
        rows_done = larger(rows_done, request(Address(d.x + row * d.x_stride + at) / kLine, false));
    }
    const int64_t from = length * piece / pieces, size = length * (piece + 1) / pieces - from;
    const double spent = (core->now - start) / double(size * streams);
    stream(d.weights + from, streams, fold > 1 ? length : d.panel_step, size, larger(0, ns_a_byte - spent),
           false);
    stall_until(rows_done);
  }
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

inline void gate(const float* gates, const float* up, int count, Activation, float* out) {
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

inline void widen(const void*, Dtype, int count, float* out) {
  write(out, count * kFloat);
  prepare(count * 0.5);
}

inline void rotate(float*, const float* turns, int pairs) {
  read(turns, 2 * pairs * kFloat);
  prepare(15);
}

inline void prepare_query(float*, int count, float) { prepare(count * 0.09); }

inline bool to_halves(const float*, int count, uint16_t* out) {
  write(out, count * kHalf);
  prepare(count * 0.06);
  return true;
}

inline void clear(float* states, int count, int value_size) {
  write(states, count * (value_size + kStateExtra) * kFloat);
  prepare(count * value_size * 0.03);
}

// The next block arrives beside the arithmetic on this one.
inline void attend(const Attend& a) {
  if (!is_active) return;
  note_work();
  const int seen = a.positions[a.count - 1] + 1 - a.first_key;
  const int keys = seen < 1 ? 1 : seen < kBlockKeys ? seen : kBlockKeys;
  const double ns = a.count * (a.key_size * kBlockKeys + a.value_size * keys) / xeon_costs.attend;
  stream(a.keys, 1, 0, a.next_bytes, 0, true);
  write(a.states, a.count * (a.value_size + kStateExtra) * kFloat);
  stream(a.next, 1, 0, a.next_bytes, ns / a.next_bytes, true);
  note_attending(ns);
}

// In the place of `values_of`, which turns a block of latents.
inline void transpose(const uint16_t* keys, int size) {
  if (!is_active) return;
  note_work();
  const int64_t values = int64_t(size) * kBlockKeys;
  stream(keys, 1, 0, values * kHalf, xeon_costs.transpose / kHalf, true);
  note_attending(double(values) * xeon_costs.transpose);
}

inline void merge(const float* states, int count, int value_size, float*) {
  if (!is_active) return;
  note_work();
  read(states, count * (value_size + kStateExtra) * kFloat);
  prepare(count * (20 + value_size * 0.04));
}

inline void conclude(const float*, int, int count, float* out) {
  write(out, count * kFloat);
  prepare(30);
}

template <bool IsAmx>
constexpr Kernels kernels() {
  constexpr double kConfigureNs = IsAmx ? 75 : 0;
  Kernels table{};
  table.limits = IsAmx ? kAmxLimits : kAvx512Limits;
  table.amax = amax;
  table.quantize = quantize;
  for (FormatKernels& format : table.for_format) format = {1, encode, dot<IsAmx>, finish};
  table.gate = gate;
  table.mix = mix;
  table.norm = norm;
  table.exponentials = exponentials;
  table.widen = widen;
  table.attention = {rotate, prepare_query, to_halves, clear, attend, merge, conclude};
  table.enter = [](int, ThreadState&) { prepare(kConfigureNs); };
  table.leave = [](const ThreadState&) { prepare(kConfigureNs); };
  return table;
}

}  // namespace xeon
