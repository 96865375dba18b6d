// An LD_PRELOAD library that runs a recent Xeon's machine code on any AVX-512 CPU. See README.md.
#pragma once
#define _GNU_SOURCE
#include <signal.h>
#include <stdbool.h>
#include <stdint.h>
#include <ucontext.h>

// Marks a function that replaces libc's. Every other symbol is hidden.
#define INTERPOSE __attribute__((visibility("default")))

enum feature { AMX, AVX512_VNNI, AVX_VNNI, AVX512_BF16, AVX512_VBMI, FEATURES };

enum op {
  LDTILECFG,
  STTILECFG,
  TILERELEASE,
  TILEZERO,
  TILELOADD,
  TILELOADDT1,
  TILESTORED,
  TDPBSSD,
  TDPBSUD,
  TDPBUSD,
  TDPBUUD,
  TDPBF16PS,
  VPDPBUSD,
  VPDPBUSDS,
  VPDPWSSD,
  VPDPWSSDS,
  VEX_VPDPBUSD,
  VEX_VPDPBUSDS,
  VEX_VPDPWSSD,
  VEX_VPDPWSSDS,
  VCVTNEPS2BF16,
  VCVTNE2PS2BF16,
  VDPBF16PS,
  VPERMB,
  VPERMI2B,
  VPERMT2B,
  VPMULTISHIFTQB,
  OPS
};

struct encoding {
  const char* name;
  enum feature feature;
  enum { NP, P66, PF3, PF2 } prefix;
  uint8_t opcode;
  enum operands { NONE, MEMORY, TILE, TILE_AND_MEMORY, THREE_TILES, TWO_VECTORS, THREE_VECTORS } operands;
  uint8_t element;  // Vectors only: bytes in an element of the last source,
  uint8_t lane;     // and bytes of the result that one mask bit governs.
};

struct instruction {
  const uint8_t *start, *end;
  enum op op;
  int reg, vvvv, rm;   // Register numbers, named after the fields that hold them.
  int length, opmask;  // Bytes in a vector; the k register, or 0 for no masking.
  bool zeroing, broadcast, in_memory;
  uint64_t segment, base, index, address_mask;  // The operand that replaces `rm` if in_memory.
};

// FAULT_NM is the use of tile data without the kernel's permission.
enum outcome { EXECUTED, FAULT_UD, FAULT_GP, FAULT_NM };

typedef union {
  uint8_t u8[64];
  int8_t i8[64];
  uint16_t u16[32];
  int16_t i16[32];
  uint32_t u32[16];
  int32_t i32[16];
  uint64_t u64[8];
} vector;

// decode.c: turns machine code into a struct instruction.
extern const struct encoding encodings[OPS];
bool decode(struct instruction* in, const greg_t* registers);
void* address(const struct instruction* in, int row);

// tiles.c: checks and executes AMX instructions.
enum outcome execute_tile(const struct instruction* in);
void clear_tile_data(void);

// vectors.c: executes VNNI, BF16 and VBMI instructions.
enum outcome execute_vector(const struct instruction* in, ucontext_t* context);

// registers.c: reads and writes the interrupted thread's vector and mask registers.
void locate_registers(void);
vector read_vector(ucontext_t* context, int number);
void write_vector(ucontext_t* context, int number, const vector* value);
uint64_t read_opmask(ucontext_t* context, int number);

// features.c: makes CPUID and arch_prctl report what is emulated.
void take_over_cpuid(void);
bool is_emulated(enum op op);
bool emulate_cpuid(greg_t* registers);
bool tile_data_permitted(void);

// counts.c: keeps the file named by XEON_EMULATOR_COUNTS.
void count(enum op op);
void clear_counts(void);

// signals.c: catches the faults, and passes on those that are the program's own.
void report(const struct instruction* in, const char* format, ...) __attribute__((format(printf, 2, 3)));
