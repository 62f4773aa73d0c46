// ldmatrix, stmatrix, mma.sync and wgmma, with the register and memory layouts of the PTX ISA.
#include <array>
#include <cmath>

#include "machine.h"

namespace tl::sim {
namespace {

int size_of(Element type) { return type == Element::tf32 ? 4 : type == Element::f16 || type == Element::bf16 ? 2 : 1; }
bool is_integer(Element type) { return type == Element::s8 || type == Element::u8; }
bool is_fp8(Element type) { return type == Element::e4m3 || type == Element::e5m2; }
float with_bits(float value, uint32_t mask) { return __builtin_bit_cast(float, __builtin_bit_cast(uint32_t, value) & mask); }
// Two to the power of an fp8 value's exponent, which is the least normal one in a subnormal.
float unit_of(float value, Element type) { return value == 0 ? 0 : std::max(with_bits(value, 0x7F800000), type == Element::e4m3 ? 0x1p-6f : 0x1p-14f); }

// Decode the elements in `bytes` bytes, to `to[0]`, `to[stride]` and so on.
void unpack(float* to, int stride, const void* from, int bytes, Element type, Origin garbage) {
  for (int i = 0; i < bytes / size_of(type); ++i, to += stride) {
    if (garbage && is_garbage((const char*)from + i * size_of(type), size_of(type))) {
      make_garbage(to, 4);
    } else if (type == Element::tf32) {
      const uint32_t truncated = ((const uint32_t*)from)[i] & ~0x1FFFu;
      memcpy(to, &truncated, 4);
    } else if (is_integer(type)) {
      *to = type == Element::s8 ? ((const int8_t*)from)[i] : ((const uint8_t*)from)[i];
    } else {
      *to = decode(Format(type), size_of(type) == 2 ? ((const uint16_t*)from)[i] : ((const uint8_t*)from)[i]);
    }
  }
}

// One instruction's operands in a warp. K has at most 32 elements.
struct Product {
  float a[16][32], b[32][256];
  Origin garbage;  // Of any element of them that is the pattern of garbage.
  int line;

  void take(float* to, int stride, const void* from, int bytes, Element type, Origin origin) {
    garbage = std::max(garbage, origin);
    unpack(to, stride, from, bytes, type, origin);
  }
  void take_word(float* to, int stride, const uint32_t* word, Element type) {
    take(to, stride, word, 4, type, may_hold_garbage(word, 4) ? garbage_in_registers(word, 4, size_of(type), line) : 0);
  }

  // Word w of a lane holds row lane/4 + 8*(w%2), at byte 4*(lane%4) + 16*(w/2).
  void take_a(int lane, const void* words, Element type) {
    for (int w = 0; w < 4; ++w) take_word(&a[lane / 4 + 8 * (w % 2)][(4 * (lane % 4) + 16 * (w / 2)) / size_of(type)], 1, (const uint32_t*)words + w, type);
  }

  // Register r of a lane holds row lane/4 + 8*(r/2%2), column 8*(r/4) + 2*(lane%4) + r%2.
  static void* sum_at(void* const* d, int row, int column) {
    return (uint32_t*)d[row % 8 * 4 + column % 8 / 2] + column / 8 * 4 + row / 8 * 2 + column % 2;
  }

  // wgmma aligns the 32 fp8 products and the accumulator to the greatest exponent among them, and drops all bits that
  // lie more than 13 below it. A product's exponent is the sum of its factors'. The sum is cut to 13 bits too.
  void add_fp8_to(void* const* d, int n, Element a_type, Element b_type, bool accumulate) const {
    static float b_units[32][256];
    for (int k = 0; k < 32; ++k)
      for (int column = 0; column < n; ++column) b_units[k][column] = unit_of(b[k][column], b_type);
    for (int row = 0; row < 16; ++row) {
      float old[256], exact[256], scales[256];
      int sums[256];
      for (int column = 0; column < n; ++column) {
        exact[column] = old[column] = accumulate ? *(float*)sum_at(d, row, column) : 0;
        scales[column] = std::max(with_bits(old[column], 0x7F800000), 0x1p-100f);
      }
      for (int k = 0; k < 32; ++k) {
        const float unit = unit_of(a[row][k], a_type);
        for (int column = 0; column < n; ++column) scales[column] = std::max(scales[column], unit * b_units[k][column]);
        for (int column = 0; column < n; ++column) exact[column] += a[row][k] * b[k][column];
      }
      for (int column = 0; column < n; ++column) scales[column] = 0x1p13f / scales[column], sums[column] = int(old[column] * scales[column]);
      for (int k = 0; k < 32; ++k)
        for (int column = 0; column < n; ++column) sums[column] += int(a[row][k] * b[k][column] * scales[column]);
      for (int column = 0; column < n; ++column)
        *(float*)sum_at(d, row, column) = std::isfinite(exact[column]) ? with_bits(sums[column] / scales[column], ~0x3FFu) : exact[column];
    }
  }

  void add_to(void* const* d, int n, Element type, bool accumulate) const {
    for (int row = 0; row < 16; ++row) {
      float sums[256];
      std::fill_n(sums, n, 0.0f);
      for (int k = 0; k < 32 / size_of(type); ++k)
        for (int column = 0; column < n; ++column) sums[column] += a[row][k] * b[k][column];
      for (int column = 0; column < n; ++column) {
        void* const sum = sum_at(d, row, column);
        if (is_integer(type)) *(int*)sum = (accumulate ? *(int*)sum : 0) + int(sums[column]);
        else *(float*)sum = (accumulate ? *(float*)sum : 0) + sums[column];
      }
    }
  }

  // Runs `add`. A sum is garbage afterwards if its row of A, its column of B or what it added to was.
  template <class Add> void track_garbage(void* const* d, int n, Element type, bool accumulate, Add add) {
    if (!garbage && std::none_of(d, d + 32, [&](void* sums) { return may_hold_garbage(sums, 2 * n); })) return add();
    bool rows[16] = {}, columns[256] = {};
    for (int k = 0; garbage && k < 32 / size_of(type); ++k) {
      for (int row = 0; row < 16; ++row) rows[row] |= is_garbage(&a[row][k], 4);
      for (int column = 0; column < n; ++column) columns[column] |= is_garbage(&b[k][column], 4);
    }
    static Origin origins[16 * 256];
    for (int i = 0; i < 16 * n; ++i)
      origins[i] = rows[i / n] || columns[i % n] ? garbage : accumulate ? garbage_in_registers(sum_at(d, i / n, i % n), 4, 4, line) : 0;
    add();
    for (int i = 0; i < 16 * n; ++i) {
      if (origins[i]) make_garbage(sum_at(d, i / n, i % n), 4);
      mark_registers(sum_at(d, i / n, i % n), 4, origins[i]);
    }
  }
} product;

template <class Offer> Offer& offer_of(int lane) { return *(Offer*)self().warp->lanes[lane]->offer; }

template <class Offer> Origin garbage_of_lanes() {
  Origin garbage = 0;
  for (int lane = 0; lane < 32; ++lane) garbage = std::max(garbage, offer_of<Offer>(lane).garbage);
  return garbage;
}

void whole_warp(void* offer, const char* what, const std::function<void()>& finish) {
  across_warp(~0u, offer, what, [&](uint32_t lanes) {
    if (lanes != ~0u) fail("All 32 lanes must take part in %s", what);
    finish();
  });
}

// Read `count` rows (of M or N) from `first` on, through a descriptor. Element (row, k) goes to `to[row * row_stride + k * k_stride]`.
void read_operand(float* to, int row_stride, int k_stride, uint64_t descriptor, int first, int count, Element type, bool is_transposed, Block& block, const Actor& actor) {
  const uint32_t start = (descriptor & 0x3FFF) << 4, leading = (descriptor >> 16 & 0x3FFF) << 4, stride = (descriptor >> 32 & 0x3FFF) << 4;
  const int width = (256 >> (descriptor >> 62)) % 256, size = size_of(type), per_chunk = 16 / size;
  const auto read = [&](uint32_t offset, int row, int k, int step) {
    const Origin garbage = note_read(block, swizzled(offset, width), 16, actor);
    product.take(to + row * row_stride + k * k_stride, step, block.shared + swizzled(offset, width), 16, type, garbage);
  };
  for (int row = 0; row < count; row += is_transposed ? per_chunk : 1) {
    const int at = first + row;
    for (int k = 0; k < 32 / size; k += is_transposed ? 1 : per_chunk) {
      // Without a swizzle, each 8 rows of 16 bytes are dense, in either order.
      if (!width) read(start + at / 8 * stride + k * size / 16 * leading + (is_transposed ? k : at) % 8 * 16, row, k, is_transposed ? row_stride : k_stride);
      else if (is_transposed) read(start + at * size / width * leading + at * size % width + k / 8 * stride + k % 8 * width, row, k, row_stride);
      else read(start + at / 8 * stride + at % 8 * width + k * size, row, k, k_stride);
    }
  }
}

void lend(Thread& thread, const Accumulator& registers) {
  for (Accumulator& busy : thread.accumulators)
    if (busy.low == registers.low && busy.high == registers.high) return void(busy = registers);
  thread.accumulators.push_back(registers);
  watch_registers(thread);
}

void take_back(Thread& thread, int pending) {
  auto& all = thread.accumulators;
  all.erase(std::remove_if(all.begin(), all.end(), [&](const Accumulator& busy) { return busy.group + pending < thread.warp->commits; }), all.end());
  watch_registers(thread);
}

}  // namespace

void load_matrices(void* to, Address row, int count, bool transposed) {
  struct Offer {
    uint16_t* to;
    uint16_t row[8];
    Origin garbage;
    Sound sound;
  } offer{(uint16_t*)to, {}};
  if (self().index % 32 < 8 * count) offer.sound = load(offer.row, row, 16);
  offer.garbage = take_garbage(offer.row, 16);
  start_load(self(), to);
  whole_warp(&offer, "ldmatrix", [&] {
    for (int lane = 0; lane < 32; ++lane) mark_registers(offer_of<Offer>(lane).to, 4 * count, 0);
    for (int lane = 0; lane < 32; ++lane)
      for (int i = 0; i < 2 * count; ++i) {
        const int r = lane / 4, c = lane % 4 * 2 + i % 2;
        const Offer& source = offer_of<Offer>(i / 2 * 8 + (transposed ? c : r));
        const int place = transposed ? r : c;
        offer_of<Offer>(lane).to[i] = source.row[place];
        if (source.garbage) mark_registers(offer_of<Offer>(lane).to + i, 2, source.garbage, source.sound >> 2 * place & 3);
      }
  });
}

void store_matrices(Address row, const void* from) {
  const Sound sound = read_registers(from, 16, 2);
  struct Offer {
    const uint32_t* from;
    uint32_t row[4];
    Origin garbage;
    Sound sound_from, sound_row;
  } offer{(const uint32_t*)from, {}, take_garbage(from, 16)};
  offer.sound_from = offer.garbage ? sound : all_of(16);
  whole_warp(&offer, "stmatrix", [] {
    const Origin garbage = garbage_of_lanes<Offer>();
    for (int lane = 0; lane < 32; ++lane) offer_of<Offer>(lane).garbage = garbage;
    for (int lane = 0; lane < 32; ++lane)
      for (int word = 0; word < 4; ++word) {
        const Offer& source = offer_of<Offer>(lane % 8 * 4 + word);
        offer_of<Offer>(lane).row[word] = source.from[lane / 8];
        offer_of<Offer>(lane).sound_row |= (source.sound_from >> lane / 8 * 4 & 15) << 4 * word;
      }
  });
  carry_garbage(offer.garbage);
  store(row, offer.row, 16, Write::plain, offer.sound_row);
}

void mma(void* d, const void* a, const void* b, Element a_type, Element b_type) {
  struct Offer {
    void* d;
    const void *a, *b;
  } offer{d, a, b};
  whole_warp(&offer, "mma.sync", [&] {
    void* sums[32];
    product.garbage = 0, product.line = now->line;
    for (int lane = 0; lane < 32; ++lane) {
      const Offer& other = offer_of<Offer>(lane);
      sums[lane] = other.d;
      product.take_a(lane, other.a, a_type);
      for (int w = 0; w < 2; ++w) product.take_word(&product.b[(4 * (lane % 4) + 16 * w) / size_of(b_type)][lane / 4], 256, (const uint32_t*)other.b + w, b_type);
    }
    product.track_garbage(sums, 8, a_type, true, [&] { product.add_to(sums, 8, a_type, true); });
  });
}

// The work is done at the wait, from what registers and shared memory hold then.
void wgmma(const Wgmma& instruction, void* d, const void* a_registers) {
  struct Offer {
    void* d;
    const void* a;
  } offer{d, a_registers};
  whole_warp(&offer, "wgmma", [&] {
    Warp& warp = *self().warp;
    if (!warp.is_fenced) fail("wgmma was issued before any wgmma.fence");
    std::array<void*, 32> sums;
    std::array<const void*, 32> a;
    for (int lane = 0; lane < 32; ++lane) sums[lane] = offer_of<Offer>(lane).d, a[lane] = offer_of<Offer>(lane).a;
    Thread* const issuer = warp.lanes[0];
    warp.gemms.back().push_back([=, line = now->line, at_issue = issuer->clock, time = ++machine->time] {
      Actor actor = issuer->actor();
      actor.event.line = line, actor.clock = &at_issue, actor.is_engine = true, actor.issued_at = time;
      const Wgmma& op = instruction;
      product.garbage = 0, product.line = line;
      for (int lane = 0; a[0] && lane < 32; ++lane) product.take_a(lane, a[lane], op.a_type);
      if (!a[0]) read_operand(product.a[0], 32, 1, op.a, issuer->index / 32 % 4 * 16, 16, op.a_type, op.transpose_a, *issuer->block, actor);
      read_operand(product.b[0], 1, 256, op.b, 0, op.n, op.b_type, op.transpose_b, *issuer->block, actor);
      product.track_garbage(sums.data(), op.n, op.a_type, op.accumulate, [&] {
        if (is_fp8(op.a_type)) product.add_fp8_to(sums.data(), op.n, op.a_type, op.b_type, op.accumulate);
        else product.add_to(sums.data(), op.n, op.a_type, op.accumulate);
      });
    });
    ++issuer->clock[issuer->agent];
    for (int lane = 0; lane < 32; ++lane) lend(*warp.lanes[lane], {(char*)sums[lane], (char*)sums[lane] + 2 * instruction.n, warp.commits, now->line});
  });
}

void wgmma_fence() { self().warp->is_fenced = true; }

void wgmma_commit() {
  whole_warp(nullptr, "wgmma.commit_group", [] { self().warp->gemms.emplace_back(), ++self().warp->commits; });
}

void wgmma_wait(int pending) {
  whole_warp(nullptr, "wgmma.wait_group", [&] {
    Warp& warp = *self().warp;
    for (; int(warp.gemms.size()) > pending + 1; warp.gemms.pop_front())
      for (const auto& multiply : warp.gemms.front()) multiply();
    for (Thread* lane : warp.lanes) take_back(*lane, pending);
    order_lanes(warp, ~0u);
  });
}

}  // namespace tl::sim
