/* Makes our kernels take the processor for one with AMX. Where it has none, each tile instruction
 * traps, and is carried out here from its bytes, as Intel's manual defines it. So the tests run the
 * machine code that users get. */
#include "ops/cpu/cpu.h"

#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>
#include <unistd.h>

enum { TILES = 8, ROWS = 16, WORDS = 16, ROW_BYTES = 4 * WORDS, SKIPPED = 77 };

/* The opcode, and then the prefix that the instruction implies: none, 66, F3 or F2. */
enum {
  CONFIGURE = 0x490,
  ZERO = 0x493,
  LOAD_ONCE = 0x4B1,
  STORE = 0x4B2,
  LOAD = 0x4B3,
  DOT_PRODUCTS = 0x5C2
};

typedef uint32_t tile[ROWS][WORDS];

static _Thread_local tile tiles[TILES];
static _Thread_local struct {
  uint8_t palette, start_row, reserved[14];
  uint16_t row_bytes[16];
  uint8_t rows[16];
} layout;
static _Thread_local bool is_configured;
static atomic_bool has_multiplied;

static void require(bool holds, const char *complaint) {
  if (holds) return;
  fprintf(stderr, "AMX: %s\n", complaint);
  _exit(EXIT_FAILURE);
}

typedef struct instruction {
  int operation, first, second, third; /* The last three number tiles. */
  bool has_memory;
  char *address;
  int64_t stride;
  int length;
} instruction;

static int64_t value_of(const greg_t *registers, int number) {
  static const int places[] = {REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP,
                               REG_RSI, REG_RDI, REG_R8,  REG_R9,  REG_R10, REG_R11,
                               REG_R12, REG_R13, REG_R14, REG_R15};
  return registers[places[number]];
}

static void decode_memory(const uint8_t *code, const greg_t *registers, instruction *out) {
  enum { INDEXED = 4, NO_INDEX = 4, NO_BASE = 5 };
  int mode = code[4] >> 6;
  int base = out->second;
  if (out->second == INDEXED) {
    int index = (code[5] >> 3 & 7) | (code[1] & 0x40 ? 0 : 8);
    if (index != NO_INDEX) out->stride = value_of(registers, index) * (1 << (code[5] >> 6));
    base = code[5] & 7;
    out->length++;
  }
  bool has_base = mode != 0 || base != NO_BASE;
  int32_t offset = 0;
  if (mode == 1) offset += (int8_t)code[out->length++];
  if (mode == 2 || !has_base) {
    memcpy(&offset, code + out->length, sizeof offset);
    out->length += (int)sizeof offset;
  }
  int64_t start = has_base ? value_of(registers, base | (code[1] & 0x20 ? 0 : 8)) : 0;
  if (!has_base && out->second != INDEXED) start = registers[REG_RIP] + out->length;
  out->address = (char *)(start + offset); // NOLINT(performance-no-int-to-ptr)
}

static instruction decode(const greg_t *registers) {
  const uint8_t *code = (const uint8_t *)registers[REG_RIP]; // NOLINT(performance-no-int-to-ptr)
  require(code[0] == 0xC4 && (code[1] & 0x1F) == 2, "an illegal instruction is not a tile's");
  instruction out = {.operation = code[3] << 4 | (code[2] & 3),
                     .first = code[4] >> 3 & 7,
                     .second = code[4] & 7,
                     .third = ~code[2] >> 3 & 7,
                     .has_memory = code[4] >> 6 != 3,
                     .length = 5};
  if (out.has_memory) decode_memory(code, registers, &out);
  return out;
}

static void configure(const char *from) {
  static const uint8_t zeros[sizeof layout.reserved];
  memcpy(&layout, from, sizeof layout);
  require(layout.palette == 1 && layout.start_row == 0 &&
              memcmp(layout.reserved, zeros, sizeof zeros) == 0,
          "the layout is not of the first palette");
  for (int i = 0; i < (int)LK_COUNT(layout.rows); i++)
    require(layout.rows[i] <= (i < TILES ? ROWS : 0) &&
                layout.row_bytes[i] <= (layout.rows[i] ? ROW_BYTES : 0),
            "a tile is too large");
  memset(tiles, 0, sizeof tiles);
}

static float half_of(uint32_t word, int half) {
  uint32_t bits = half ? word & 0xFFFF0000U : word << 16;
  float value = 0;
  memcpy(&value, &bits, sizeof value);
  return value;
}

static void add_dot_products(int sums, int a, int b) {
  require(sums != a && sums != b && a != b, "a product names one tile twice");
  require(layout.rows[sums] == layout.rows[a] && layout.row_bytes[sums] == layout.row_bytes[b] &&
              layout.row_bytes[a] == 4 * layout.rows[b],
          "a product's tiles do not fit each other");
  for (int row = 0; row < layout.rows[sums]; row++) {
    float line[WORDS];
    memcpy(line, tiles[sums][row], sizeof line);
    for (int k = 0; k < 2 * layout.rows[b]; k++)
      for (int column = 0; column < WORDS; column++)
        line[column] +=
            half_of(tiles[a][row][k / 2], k % 2) * half_of(tiles[b][k / 2][column], k % 2);
    memcpy(tiles[sums][row], line, layout.row_bytes[sums]);
  }
  has_multiplied = true;
}

static void emulate(int signal_number, siginfo_t *info, void *context) {
  greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
  instruction own = decode(registers);
  require(is_configured || own.operation == CONFIGURE, "a tile is used with no layout");
  switch (own.operation) {
  case CONFIGURE: /* Without an operand, it releases the tiles. */
    is_configured = own.has_memory;
    if (own.has_memory) configure(own.address);
    break;
  case ZERO:
    memset(tiles[own.first], 0, sizeof(tile));
    break;
  case LOAD:
  case LOAD_ONCE:
  case STORE:
    require(own.has_memory, "a load or store has no address");
    for (int row = 0; own.has_memory && row < layout.rows[own.first]; row++) {
      char *memory = own.address + row * own.stride;
      size_t bytes = layout.row_bytes[own.first];
      if (own.operation != STORE) memcpy(tiles[own.first][row], memory, bytes);
      if (own.operation == STORE) memcpy(memory, tiles[own.first][row], bytes);
    }
    break;
  default:
    require(own.operation == DOT_PRODUCTS, "an instruction is not emulated");
    add_dot_products(own.first, own.second, own.third);
  }
  registers[REG_RIP] += own.length;
}

// NOLINTBEGIN(bugprone-reserved-identifier): the linker's names
bool __real_lk_cpu_has_amx(void);
bool __wrap_lk_cpu_has_amx(void);

/* CMocka takes the signal at the start of each test, so it is taken back here. */
bool __wrap_lk_cpu_has_amx(void) {
  struct sigaction action = {.sa_sigaction = emulate, .sa_flags = SA_SIGINFO};
  require(sigaction(SIGILL, &action, NULL) == 0, "cannot catch the instructions");
  return true;
}

static void require_use(void) {
  require(has_multiplied || __real_lk_cpu_has_amx(), "no kernel used it");
}
// NOLINTEND(bugprone-reserved-identifier)

static __attribute__((constructor)) void start(void) {
  if (!lk_cpu_has_bf16()) _exit(SKIPPED);
  require(atexit(require_use) == 0, "cannot start");
}
