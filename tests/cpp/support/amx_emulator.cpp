// Runs the AMX kernel's own machine code on a processor that has everything else that it needs. Each matrix instruction
// traps, and is carried out here as Intel's manual describes it. One that the hardware would refuse still kills the
// test.
#if defined(__x86_64__) && defined(__linux__)
#include <cpuid.h>
#include <ucontext.h>
#include <xmmintrin.h>

#include <array>
#include <bit>
#include <csignal>
#include <cstring>

#include "backends/cpu/isa/amx_config.h"

namespace foveal::test {
namespace {

constexpr int kSide = 16, kRegisters = 8;
using Shapes = cpu::AmxConfig::Shapes;
using Square = std::array<std::array<uint32_t, kSide>, kSide>;

struct Unit {
  Shapes shapes;
  std::array<Square, kRegisters> squares;

  /// The only shape that is emulated.
  bool is_square(int index) const {
    return index < kRegisters && shapes.palette == 1 && shapes.rows[index] == kSide && shapes.row_bytes[index] == 64;
  }
};

constinit thread_local Unit unit{};

/// One with a three-byte VEX prefix.
struct Instruction {
  enum Prefix : uint8_t { kNone, k66, kF3, kF2 };

  int opcode, prefix, reg, rm, vvvv, length = 5;
  char* address = nullptr;  ///< Without the index
  int64_t stride = 0;       ///< The scaled index

  Instruction(const uint8_t* code, const greg_t* registers)
      : opcode(code[3]), prefix(code[2] & 3), reg(code[4] >> 3 & 7), rm(code[4] & 7), vvvv(~code[2] >> 3 & 15) {
    constexpr int kByNumber[] = {REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP, REG_RSI, REG_RDI,
                                 REG_R8,  REG_R9,  REG_R10, REG_R11, REG_R12, REG_R13, REG_R14, REG_R15};
    const int mod = code[4] >> 6;
    if (mod == 3) return;
    int base = rm;
    if (rm == 4) {
      const int sib = code[length++], index = (sib >> 3 & 7) | (~code[1] >> 3 & 8);
      base = sib & 7;
      if (index != 4) stride = registers[kByNumber[index]] << (sib >> 6);
    }
    // The kernels give no displacement, but rbp and r13 are encoded with a byte of zero.
    length += mod;
    address = std::bit_cast<char*>(registers[kByNumber[base | (~code[1] >> 2 & 8)]]);
  }
};

/// Even and odd elements are summed apart. Products of two bfloat16 are exact, and subnormals count as zero.
void multiply(Square& sums, const Square& left, const Square& right) {
  const auto low = [](uint32_t pair) { return std::bit_cast<float>(pair << 16); };
  const auto high = [](uint32_t pair) { return std::bit_cast<float>(pair & 0xffff0000U); };
  constexpr unsigned kSubnormalsAreZero = 0x40;
  _mm_setcsr(_MM_MASK_MASK | _MM_FLUSH_ZERO_ON | kSubnormalsAreZero);
  for (int row = 0; row < kSide; ++row) {
    std::array<float, kSide> even{}, odd{};
    for (int step = 0; step < kSide; ++step) {
      for (int column = 0; column < kSide; ++column) {
        even[column] += low(left[row][step]) * low(right[step][column]);
        odd[column] += high(left[row][step]) * high(right[step][column]);
      }
    }
    for (int column = 0; column < kSide; ++column) {
      uint32_t& sum = sums[row][column];
      sum = std::bit_cast<uint32_t>(std::bit_cast<float>(sum) + (even[column] + odd[column]));
    }
  }
}

/// The left operand's bytes are signed.
template <class RightByte>
void multiply_bytes(Square& sums, const Square& left, const Square& right) {
  for (int row = 0; row < kSide; ++row) {
    for (int step = 0; step < kSide; ++step) {
      const auto a = std::bit_cast<std::array<int8_t, 4>>(left[row][step]);
      for (int column = 0; column < kSide; ++column) {
        const auto b = std::bit_cast<std::array<RightByte, 4>>(right[step][column]);
        sums[row][column] += a[0] * b[0] + a[1] * b[1] + a[2] * b[2] + a[3] * b[3];
      }
    }
  }
}

/// Null if the instruction is not a product that is emulated.
auto product_of(const Instruction& i) -> decltype(&multiply) {
  constexpr int kBfloat16 = 0x5c, kBytes = 0x5e;
  if (i.prefix == Instruction::kF3 && i.opcode == kBfloat16) return multiply;
  if (i.prefix == Instruction::kF3 && i.opcode == kBytes) return multiply_bytes<uint8_t>;
  return i.prefix == Instruction::kF2 && i.opcode == kBytes ? multiply_bytes<int8_t> : nullptr;
}

bool run(const Instruction& i) {
  constexpr int kControl = 0x49, kMove = 0x4b;
  if (i.opcode == kControl && i.prefix == Instruction::kNone && i.address != nullptr) {
    unit = {};
    std::memcpy(&unit.shapes, i.address, sizeof(Shapes));
    return unit.shapes.palette <= 1;
  }
  if (i.opcode == kControl && i.prefix == Instruction::k66 && i.address != nullptr) {
    std::memcpy(i.address, &unit.shapes, sizeof(Shapes));
    return true;
  }
  if (!unit.is_square(i.reg)) return false;
  Square& square = unit.squares[i.reg];
  if (i.opcode == kControl && i.prefix == Instruction::kF2) {
    square = {};
  } else if (i.opcode == kMove && i.prefix == Instruction::kF2 && i.address != nullptr) {
    for (int row = 0; row < kSide; ++row) std::memcpy(&square[row], i.address + row * i.stride, sizeof square[row]);
  } else if (i.opcode == kMove && i.prefix == Instruction::kF3 && i.address != nullptr) {
    for (int row = 0; row < kSide; ++row) std::memcpy(i.address + row * i.stride, &square[row], sizeof square[row]);
  } else if (product_of(i) != nullptr && unit.is_square(i.rm) && unit.is_square(i.vvvv) && i.reg != i.rm &&
             i.reg != i.vvvv && i.rm != i.vvvv) {
    product_of(i)(square, unit.squares[i.rm], unit.squares[i.vvvv]);
  } else {
    return false;
  }
  return true;
}

/// Goes on while matrix instructions follow each other, since a trap takes far longer than any of them.
void on_illegal_instruction(int /*signal*/, siginfo_t* /*info*/, void* context) {
  greg_t* registers = static_cast<ucontext_t*>(context)->uc_mcontext.gregs;
  const greg_t start = registers[REG_RIP];
  for (;;) {
    const auto* code = std::bit_cast<const uint8_t*>(registers[REG_RIP]);
    if (code[0] != 0xc4 || (code[1] & 31) != 2 || (code[2] & 0x84) != 0) break;
    const Instruction instruction(code, registers);
    if (!run(instruction)) break;
    registers[REG_RIP] += instruction.length;
  }
  if (registers[REG_RIP] == start) static_cast<void>(std::signal(SIGILL, SIG_DFL));
}

[[gnu::constructor]] void emulate_amx() {
  constexpr unsigned kAmxTile = 1U << 24;
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx);
  if ((edx & kAmxTile) != 0) return;
  struct sigaction action {};
  action.sa_sigaction = on_illegal_instruction;
  action.sa_flags = SA_SIGINFO;
  if (sigaction(SIGILL, &action, nullptr) == 0) cpu::assume_amx();
}

}  // namespace
}  // namespace foveal::test
#endif
