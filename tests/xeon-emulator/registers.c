// The interrupted thread's vector and mask registers. Linux puts them in the signal frame, in
// XSAVE's standard format, and loads them from there when the handler returns.
#include "xeon_emulator.h"

#include <cpuid.h>
#include <string.h>

// XSAVE's components. Registers 0-15 are spread over three of them.
enum component { XMM = 1, YMM_HIGH = 2, OPMASKS = 5, ZMM_HIGH = 6, ZMM_16_TO_31 = 7 };
enum { XSTATE_BV = 512 };

static struct {
  uint32_t offset, size;
} layout[8] = {[XMM] = {160, 256}};

// Intel and AMD use different offsets.
void locate_registers(void) {
  uint32_t c, d;
  for (int i = YMM_HIGH; i <= ZMM_16_TO_31; i++)
    __cpuid_count(0xD, i, layout[i].size, layout[i].offset, c, d);
}

// A component whose XSTATE_BV bit is clear is all zeros, whatever the frame holds, and would not
// be loaded back. So write the zeros out and set the bit.
static uint8_t* component(ucontext_t* context, enum component i) {
  uint8_t* area = (uint8_t*)context->uc_mcontext.fpregs;
  if (!(area[XSTATE_BV] & 1 << i)) memset(area + layout[i].offset, 0, layout[i].size);
  area[XSTATE_BV] |= 1 << i;
  return area + layout[i].offset;
}

// Where a register keeps the first, second, third or fourth 16 of its bytes.
static uint8_t* quarter(ucontext_t* context, int number, int q) {
  if (number >= 16) return component(context, ZMM_16_TO_31) + 64 * (number - 16) + 16 * q;
  if (q >= 2) return component(context, ZMM_HIGH) + 32 * number + 16 * (q - 2);
  return component(context, q ? YMM_HIGH : XMM) + 16 * number;
}

vector read_vector(ucontext_t* context, int number) {
  vector value;
  for (int q = 0; q < 4; q++) memcpy(value.u8 + 16 * q, quarter(context, number, q), 16);
  return value;
}

void write_vector(ucontext_t* context, int number, const vector* value) {
  for (int q = 0; q < 4; q++) memcpy(quarter(context, number, q), value->u8 + 16 * q, 16);
}

uint64_t read_opmask(ucontext_t* context, int number) {
  return ((uint64_t*)component(context, OPMASKS))[number];
}
