// Decodes the emulated instructions. All are in opcode map 0F38, and none has an immediate.
#include "xeon_emulator.h"

#include <asm/prctl.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

// AMX and AVX_VNNI have a VEX prefix, the others EVEX. W is set for 8-byte elements only.
const struct encoding encodings[OPS] = {
    [LDTILECFG] = {"ldtilecfg", AMX, NP, 0x49, MEMORY},
    [STTILECFG] = {"sttilecfg", AMX, P66, 0x49, MEMORY},
    [TILERELEASE] = {"tilerelease", AMX, NP, 0x49, NONE},
    [TILEZERO] = {"tilezero", AMX, PF2, 0x49, TILE},
    [TILELOADD] = {"tileloadd", AMX, PF2, 0x4B, TILE_AND_MEMORY},
    [TILELOADDT1] = {"tileloaddt1", AMX, P66, 0x4B, TILE_AND_MEMORY},
    [TILESTORED] = {"tilestored", AMX, PF3, 0x4B, TILE_AND_MEMORY},
    [TDPBSSD] = {"tdpbssd", AMX, PF2, 0x5E, THREE_TILES},
    [TDPBSUD] = {"tdpbsud", AMX, PF3, 0x5E, THREE_TILES},
    [TDPBUSD] = {"tdpbusd", AMX, P66, 0x5E, THREE_TILES},
    [TDPBUUD] = {"tdpbuud", AMX, NP, 0x5E, THREE_TILES},
    [TDPBF16PS] = {"tdpbf16ps", AMX, PF3, 0x5C, THREE_TILES},
    [VPDPBUSD] = {"vpdpbusd", AVX512_VNNI, P66, 0x50, THREE_VECTORS, 4, 4},
    [VPDPBUSDS] = {"vpdpbusds", AVX512_VNNI, P66, 0x51, THREE_VECTORS, 4, 4},
    [VPDPWSSD] = {"vpdpwssd", AVX512_VNNI, P66, 0x52, THREE_VECTORS, 4, 4},
    [VPDPWSSDS] = {"vpdpwssds", AVX512_VNNI, P66, 0x53, THREE_VECTORS, 4, 4},
    [VEX_VPDPBUSD] = {"vex_vpdpbusd", AVX_VNNI, P66, 0x50, THREE_VECTORS, 4, 4},
    [VEX_VPDPBUSDS] = {"vex_vpdpbusds", AVX_VNNI, P66, 0x51, THREE_VECTORS, 4, 4},
    [VEX_VPDPWSSD] = {"vex_vpdpwssd", AVX_VNNI, P66, 0x52, THREE_VECTORS, 4, 4},
    [VEX_VPDPWSSDS] = {"vex_vpdpwssds", AVX_VNNI, P66, 0x53, THREE_VECTORS, 4, 4},
    [VCVTNEPS2BF16] = {"vcvtneps2bf16", AVX512_BF16, PF3, 0x72, TWO_VECTORS, 4, 2},
    [VCVTNE2PS2BF16] = {"vcvtne2ps2bf16", AVX512_BF16, PF2, 0x72, THREE_VECTORS, 4, 2},
    [VDPBF16PS] = {"vdpbf16ps", AVX512_BF16, PF3, 0x52, THREE_VECTORS, 4, 4},
    [VPERMB] = {"vpermb", AVX512_VBMI, P66, 0x8D, THREE_VECTORS, 1, 1},
    [VPERMI2B] = {"vpermi2b", AVX512_VBMI, P66, 0x75, THREE_VECTORS, 1, 1},
    [VPERMT2B] = {"vpermt2b", AVX512_VBMI, P66, 0x7D, THREE_VECTORS, 1, 1},
    [VPMULTISHIFTQB] = {"vpmultishiftqb", AVX512_VBMI, P66, 0x83, THREE_VECTORS, 8, 1},
};

// Reads the SIB byte and the displacement that follow a ModRM byte which names memory.
static void decode_memory(struct instruction* in, const greg_t* registers, int mod, int x, int disp8_scale) {
  static const int slot[16] = {REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP, REG_RSI, REG_RDI,
                               REG_R8,  REG_R9,  REG_R10, REG_R11, REG_R12, REG_R13, REG_R14, REG_R15};
  int base = in->rm;
  bool has_sib = base % 8 == 4;
  if (has_sib) {
    int sib = *in->end++, index = x | (sib >> 3 & 7);
    if (index != 4) in->index = (uint64_t)registers[slot[index]] << (sib >> 6);
    base = (base & 8) | (sib & 7);
  }
  bool has_base = mod != 0 || base % 8 != 5;
  int32_t displacement = 0;
  if (mod == 1) displacement = (int8_t)*in->end++ * disp8_scale;
  if (mod == 2 || !has_base) memcpy(&displacement, in->end, 4), in->end += 4;
  in->base = (has_base ? (uint64_t)registers[slot[base]] : has_sib ? 0 : (uint64_t)in->end) + displacement;
}

// Whether the fields are ones that this encoding allows. The CPU raises #UD for the rest.
static bool operands_fit(const struct instruction* in, const struct encoding* e) {
  if (in->length > (e->feature == AMX ? 16 : 64) || (in->zeroing && !in->opmask)) return false;
  if (in->broadcast && (!in->in_memory || e->element == 1)) return false;
  switch (e->operands) {
    case NONE:
      return !in->vvvv && !in->in_memory && in->reg % 8 == 0 && in->rm % 8 == 0;
    case MEMORY:
      return !in->vvvv && in->in_memory && in->reg % 8 == 0;
    case TILE:
      return !in->vvvv && !in->in_memory && in->rm % 8 == 0;
    case TILE_AND_MEMORY:
      return !in->vvvv && in->in_memory && in->rm % 8 == 4;
    case THREE_TILES:
      return !in->in_memory;
    case TWO_VECTORS:
      return !in->vvvv;
    default:
      return true;
  }
}

// Decodes the instruction at RIP; false unless it is a well-formed one from the table.
//   VEX:  C4 | ~R ~X ~B map:5     | W ~vvvv:4 L prefix:2 |                     opcode | mod:2 reg:3 rm:3
//   EVEX: 62 | ~R ~X ~B ~R' map:4 | W ~vvvv:4 1 prefix:2 | z L:2 b ~V' mask:3 | opcode | mod:2 reg:3 rm:3
bool decode(struct instruction* in, const greg_t* registers) {
  const uint8_t* p = (const uint8_t*)registers[REG_RIP];
  *in = (struct instruction){.start = p, .address_mask = UINT64_MAX};
  for (; *p != 0xC4 && *p != 0x62; p++) {  // Address-size and segment prefixes may come first.
    if (*p == 0x67)
      in->address_mask = UINT32_MAX;
    else if (*p == 0x64)
      syscall(SYS_arch_prctl, ARCH_GET_FS, &in->segment);
    else if (*p == 0x65)
      syscall(SYS_arch_prctl, ARCH_GET_GS, &in->segment);
    else if (*p != 0x26 && *p != 0x2E && *p != 0x36 && *p != 0x3E)
      return false;
  }
  bool evex = *p == 0x62;
  if ((p[1] & (evex ? 0x0F : 0x1F)) != 2 || (evex && !(p[2] & 4))) return false;
  int opcode = p[3 + evex], modrm = p[4 + evex], x = ~p[1] >> 3 & 8;
  in->end = p + 5 + evex;
  in->in_memory = modrm >> 6 != 3;
  in->reg = (~p[1] >> 4 & 8) | (modrm >> 3 & 7);
  in->rm = (~p[1] >> 2 & 8) | (modrm & 7);
  in->vvvv = ~p[2] >> 3 & 15;
  in->length = 16 << (evex ? p[3] >> 5 & 3 : p[2] >> 2 & 1);
  if (evex) {
    in->reg |= ~p[1] & 16, in->vvvv |= (~p[3] & 8) << 1;
    if (!in->in_memory) in->rm |= x << 1;
    in->zeroing = p[3] & 0x80, in->broadcast = p[3] & 0x10, in->opmask = p[3] & 7;
  }
  for (in->op = 0; in->op < OPS; in->op++) {
    const struct encoding* e = &encodings[in->op];
    if (e->opcode != opcode || e->prefix != (p[2] & 3u) || (e->element == 8) != p[2] >> 7) continue;
    if (evex == (e->feature == AMX || e->feature == AVX_VNNI) || !operands_fit(in, e)) continue;
    if (in->in_memory)
      decode_memory(in, registers, modrm >> 6, x, !evex ? 1 : in->broadcast ? e->element : in->length);
    return true;
  }
  return false;
}

// Tile loads and stores take the scaled index as the row stride; an ordinary operand is "row 1".
void* address(const struct instruction* in, int row) {
  return (void*)(in->segment + ((in->base + row * in->index) & in->address_mask));
}
