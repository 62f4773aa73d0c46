// The simulator's twin of <tl/hardware.h>: the same functions, run on a CPU and checked.
#pragma once

#include <tl/registers.h>
#include <tl/runtime.h>
#include <tl/scalar_runtime.h>

#define TL_SIMULATOR
#define TL_DEVICE inline
#define TL_RESTRICT
#define TL_LIBM(name) __builtin_##name
#define TL_LINE int line = __builtin_LINE()
#define TL_UNWATCHED __attribute__((no_sanitize("kernel-address")))  // Its accesses are no CUDA function's.
#define __global__ TL_UNWATCHED
#define __device__
#define __host__
#define __noinline__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)
#define __cluster_dims__(...)
#define threadIdx (tl::sim::now->thread_index)
#define blockIdx (tl::sim::now->block_index)
#define blockDim (tl::sim::now->block_size)
#define gridDim (tl::sim::now->grid_size)

namespace tl {

// Memory

template <class T> struct Mutable { using type = T; };
template <class T> struct Mutable<const T> { using type = T; };

struct RawAddress {
  int64_t value;
};

template <class T> struct Pointer {
  sim::Address address;
  void operator=(RawAddress raw) { address = {(char*)raw.value, (const char*)4096, (const char*)-1, nullptr, sim::alias_of(this)}; }
  Pointer operator+(Index index) const { return {{address.at + index.value * int64_t(sizeof(T)), address.low, address.high, address.name, address.alias}}; }
  typename Mutable<T>::type operator[](Index index) const {
    typename Mutable<T>::type value;
    sim::Address element = address;
    element.at += index.value * int64_t(sizeof(T));
    sim::load(&value, element, sizeof(T));
    return value;
  }
  operator sim::Address() const { return address; }
};
template <class T> using tensor = Pointer<T>;

template <class T> Pointer<T> shared(int offset, int bytes, const char* name) {
  char* const start = sim::now->shared + offset;
  return {{start, start, start + bytes, name}};
}
template <class T> RawAddress tensor_at(int64_t address) { return {address}; }
template <class T, class U> Pointer<T> view(Pointer<U> pointer) { return {pointer.address}; }
template <class T> void store(Pointer<T> to, T value) {
  if (sim::now->garbage) sim::make_garbage(&value, sizeof(T));
  sim::store(to, &value, sizeof(T));
}
template <class T> struct Writable : Pointer<T> {};
template <class T> Writable<T> hand_over(Pointer<T> pointer) { return sim::hand_over(pointer), Writable<T>{pointer}; }
template <class T> T* hand_over(T* pointer) { return pointer; }
template <class T> typename Mutable<T>::type* plain_pointer(Pointer<T> pointer, const sim::Loan& loan = {}, bool is_writable = false) {
  return sim::show_to_foreign_code(pointer), loan.start(pointer, is_writable), (typename Mutable<T>::type*)pointer.address.at;
}
template <class T> typename Mutable<T>::type* plain_pointer(Writable<T> pointer, const sim::Loan& loan = {}) { return plain_pointer<T>(pointer, loan, true); }
template <class T> T* plain_pointer(T* pointer) {
  sim::lend_registers(shows_garbage<T>);
  return pointer;
}
template <class T> TL_UNWATCHED T load_fresh(Pointer<T> from) { return sim::check_fresh_load(from, sizeof(T)), *(const T*)from.address.at; }
template <class T> void store_fresh(Pointer<T> to, T word) { sim::store(hand_over(to), &word, sizeof(T), sim::Write::atomic); }
inline uint32_t shared_address(sim::Address pointer) { return uint32_t(pointer.at - sim::now->shared); }

inline sim::Sound read_bytes(void* to, sim::Address from, int bytes) { return sim::load(to, from, bytes); }
template <class T> sim::Sound read_bytes(void* to, const T* from, int bytes) {
  return __builtin_memcpy(to, from, bytes), sim::read_registers(from, bytes, sizeof(T));
}
inline void write_bytes(sim::Address to, const void* from, int bytes, sim::Sound sound) { sim::store(to, from, bytes, sim::Write::plain, sound); }
inline void write_bytes(void* to, const void* from, int bytes, sim::Sound sound) { sim::write_registers(to, from, bytes, sound); }

namespace sim {
template <class T> T nowhere() { return T{}; }
}  // namespace sim
template <int Bytes, class To, class From> void move(To to, From from, bool exists = true) {
  char word[Bytes] = {};
  write_bytes(to, word, Bytes, exists ? read_bytes(word, from, Bytes) : 0);
}
template <int Bytes, class To, class From> void move(To* to, Pointer<From> from, bool exists = true) {
  const char zeros[Bytes] = {};
  exists ? sim::load_into_registers(to, from, Bytes) : sim::write_registers(to, zeros, Bytes);
}
template <int Bytes, int Choices, class To, class T> void move_chosen(To to, const T* first, int choice) {
  if (unsigned(choice) >= Choices) sim::fail("Vector %d is outside a thread's %d", choice, Choices);
  move<Bytes>(to, (const T*)((const char*)first + choice * Bytes));
}
template <int Bytes, class To, class From> void store_words(To to, From from) { move<Bytes>(to, from); }
template <int Bytes, bool InL1 = false> void move_async(sim::Address to, sim::Address from, bool exists = true) {
  sim::copy_async(to, from, Bytes, exists);
}
template <class Pointer> void warm_element(Pointer) {}
using sim::commit_copies;
template <int Pending> void await_copies() { sim::await_copies(Pending); }

// `offset` comes from indices that the compiler could not prove to be inside their dims.
template <class T> T checked(T offset, bool is_inside, const char* name, TL_LINE) {
  if (!is_inside) sim::now->line = line, sim::fail("An index is outside `%s`", name);
  return offset;
}

// Numbers

template <Format F> float widen(Narrow<F> value) { return sim::decode(F, value.bits); }
template <Format F> Narrow<F> narrow(float value) { return {decltype(Narrow<F>::bits)(sim::encode(F, value))}; }
template <Format F> void convert_pair(Narrow<F>* to, const float* from) {
  for (int i = 0; i < 2; ++i) {
    if (sim::is_watched(from + i)) sim::read_registers(from + i, 4, 4);
    sim::Assignment<Narrow<F>>{to + i} = narrow<F>(from[i]);
  }
}
template <Format F> void widen_pair(half* to, const Narrow<F>* from) {
  for (int i = 0; i < 2; ++i) {
    if (sim::is_watched(from + i)) sim::read_registers(from + i, 1, 1);
    sim::Assignment<half>{to + i} = narrow<Format::f16>(widen(from[i]));
  }
}
template <class To, class From> To truncate(From value) {
  constexpr bool is_signed = To(-1) < 0;
  constexpr To most = To(~0ul >> (64 - 8 * sizeof(To) + is_signed)), least = is_signed ? -most - 1 : 0;
  return value != value ? 0 : value >= From(most) ? most : value <= From(least) ? least : To(value);
}
inline float reciprocal_root(float x) { return 1.0f / __builtin_sqrtf(x); }
// The volatile copies keep the operation between the two changes of the rounding mode.
#define TL_ROUNDED(name, result)                                                          \
  template <Rounding R, class T> T rounded_##name(T first, T second = 0, T third = 0) {   \
    sim::set_rounding(R);                                                                 \
    const volatile T x = first, y = second, z = third, rounded = result;                  \
    sim::set_rounding(Rounding::rn);                                                      \
    return rounded;                                                                       \
  }
TL_ROUNDED(add, x + y) TL_ROUNDED(mul, x * y) TL_ROUNDED(div, x / y)
TL_ROUNDED(fma, sizeof(T) == 4 ? __builtin_fmaf(x, y, z) : __builtin_fma(x, y, z))
TL_ROUNDED(sqrt, sizeof(T) == 4 ? __builtin_sqrtf(x) : __builtin_sqrt(x))
#define TL_FAST(name) inline float fast_##name(float x) { return __builtin_##name##f(x); }
TL_FAST(exp) TL_FAST(exp10) TL_FAST(log) TL_FAST(log2) TL_FAST(log10) TL_FAST(sin) TL_FAST(cos) TL_FAST(tan)
inline float fast_rcp(float x) { return 1.0f / x; }
inline int dp4a(int a, int b, int sum) {
  for (int shift = 0; shift < 32; shift += 8) sum += int8_t(a >> shift) * int8_t(b >> shift);
  return sum;
}
inline int leading_zeros(uint64_t bits) { return __builtin_clzl(bits); }
inline uint64_t wide_product(uint32_t a, uint32_t b) { return uint64_t(a) * b; }
inline int count_ones(uint64_t bits) { return __builtin_popcountl(bits); }
inline float max_keeping_nan(float a, float b) { return a != a || a > b ? a : b; }

// Threads

inline int grid_blocks() { return gridDim.x; }
inline void sync_threads(TL_LINE) { sim::now->line = line, sim::barrier(0, 0, true); }
inline void sync_warp(uint32_t mask = ~0u, TL_LINE) { sim::now->line = line, sim::sync_warp(mask); }
inline void named_barrier_sync(int id, int threads, TL_LINE) { sim::now->line = line, sim::barrier(id, threads, true); }
inline void named_barrier_arrive(int id, int threads, TL_LINE) { sim::now->line = line, sim::barrier(id, threads, false); }
inline void sync_threads(bool* any, TL_LINE) { sim::now->line = line, sim::barrier(0, 0, true, any); }
inline void sync_warp(uint32_t mask, bool* any, TL_LINE) { sync_warp(mask, line), *any = sim::ballot(*any, mask); }
inline void named_barrier_sync(int id, int threads, bool* any, TL_LINE) { sim::now->line = line, sim::barrier(id, threads, true, any); }
using sim::fence_device;
inline void fence_release() { fence_device(); }
inline void fence_acquire() { fence_device(); }
inline bool keep_looping(bool condition, TL_LINE) { return sim::now->line = line, sim::spin(), condition; }
inline void check(bool condition, const char* message, TL_LINE) {
  if (!condition) sim::now->line = line, sim::fail("Assertion failed: %s", message);
}
inline void expect(bool condition, const char* message, TL_LINE) {
  if (!condition) sim::now->line = line, sim::fail("%s", message);
}
using sim::ballot, sim::print;
template <Shuffle Kind> uint32_t shuffle_word(uint32_t word, int lane, int width, uint32_t mask) {
  return sim::shuffle(Kind, word, lane, width, mask);
}
template <class T, class Combine> T across_warp(T word, Combine combine) {
  for (int lane = 1; lane < 32; lane *= 2) word = combine(word, T(sim::shuffle(Shuffle::butterfly, word, lane, 32, ~0u)));
  return word;
}
template <class T> T warp_sum(T word) { return across_warp(word, [](uint32_t a, uint32_t b) { return T(a + b); }); }
template <class T> T warp_max(T word) { return across_warp(word, [](T a, T b) { return a < b ? b : a; }); }
template <class T> T warp_min(T word) { return across_warp(word, [](T a, T b) { return b < a ? b : a; }); }
template <Atomic Kind, class T, class Combine> TL_UNWATCHED T atomic(Pointer<T> to, T value, Combine combine) {
  T old;
  if (to.address.at < to.address.low || to.address.at + sizeof(T) > to.address.high) sim::load(&old, to, sizeof(T));
  old = *(const T*)to.address.at;
  const T combined = combine(old, value);
  sim::store(to, &combined, sizeof(T), Kind == Atomic::other && is_same<T, uint8_t>() ? sim::Write::nibble : sim::Write::atomic);
  return old;
}

namespace sim {
template <class T, class Function>
void check_monoid(Function function, T identity, T element, const char* fields, bool combines_identities, int count, int64_t row, int64_t place,
                  int64_t length, TL_LINE) {
  const auto combine = [](const void* function, const void* operands, void* result) { *(T*)result = (*(const Function*)function)((const T*)operands); };
  now->line = line;
  check_monoid({combine, &function, &identity, sizeof(T), fields, combines_identities}, &element, count, row, place, length);
}
}  // namespace sim

// Matrices

template <class T> constexpr sim::Element element_of =
    is_same<T, half>() ? sim::Element::f16 : is_same<T, bfloat16>() ? sim::Element::bf16
    : is_same<T, float8_e4m3>() ? sim::Element::e4m3 : is_same<T, float8_e5m2>() ? sim::Element::e5m2
    : is_same<T, float>() ? sim::Element::tf32 : is_same<T, int8_t>() ? sim::Element::s8 : sim::Element::u8;

template <int Count, bool Transposed> void load_matrices(void* to, sim::Address row) { sim::load_matrices(to, row, Count, Transposed); }
using sim::store_matrices;
inline uint32_t truncate_to_bfloat16_pair(float low, float high) {
  const auto half = [](float value) { return value != value ? 0x7FFF : __builtin_bit_cast(uint32_t, value) >> 16; };
  return half(low) | half(high) << 16;
}
template <class A, class B> void mma(void* d, const A* a, const B* b) { sim::mma(d, a, b, element_of<A>, element_of<B>); }

template <int N, class A, class B, bool TransposeA, bool TransposeB> void wgmma_shared(void* d, uint64_t a, uint64_t b, bool accumulate) {
  sim::wgmma({N, element_of<A>, element_of<B>, TransposeA, TransposeB, accumulate, a, b}, d, nullptr);
}
template <int N, class A, class B, bool, bool TransposeB> void wgmma_registers(void* d, const void* a, uint64_t b, bool accumulate) {
  sim::wgmma({N, element_of<A>, element_of<B>, false, TransposeB, accumulate, 0, b}, d, a);
}
inline uint64_t advance_descriptor(uint64_t descriptor, int bytes) {
  return (descriptor & ~0xFFFFFFFFul) | (uint32_t(descriptor) + (bytes >> 4));
}
using sim::wgmma_commit, sim::wgmma_fence;
template <int Pending> void wgmma_wait(TL_LINE) { sim::now->line = line, sim::wgmma_wait(Pending); }
template <int Count> void pin_registers(void*) {}

// Hopper

using sim::fence_proxy_async, sim::mbarrier_init, sim::mbarrier_wait, sim::tma_store_commit;
inline void cluster_sync(TL_LINE) { sim::now->line = line, sim::cluster_barrier(); }
inline void cluster_meet(TL_LINE) { cluster_sync(line); }
inline bool elect_one() { return sim::sync_warp(~0u), threadIdx.x % 32 == 0; }
inline void await_previous_grid() {}
inline void allow_next_grid() {}
template <int Count> void release_registers() { sim::change_registers(Count, false); }
template <int Count> void claim_registers() { sim::change_registers(Count, true); }
using sim::fence_mbarrier_init;
inline void mbarrier_arrive(sim::Address barrier) { sim::mbarrier_arrive(barrier, -1, 0); }
inline void mbarrier_arrive_in_block(sim::Address barrier, int rank) { sim::mbarrier_arrive(barrier, rank, 0); }
inline void mbarrier_arrive_expecting(sim::Address barrier, int bytes) { sim::mbarrier_arrive(barrier, -1, bytes); }
inline void prefetch_tensor_map(const TensorMap&) {}
template <int Blocks, int, class... Indices> void tma_load(sim::Address to, const TensorMap& map, sim::Address barrier, Indices... index) {
  const int at[] = {index...};
  sim::tma_load(to, map, barrier, at, sizeof...(index), Blocks);
}
template <int Mask, int, bool IsOwn = false, class... Indices> void tma_fetch(sim::Address to, const TensorMap& map, sim::Address barrier, Indices... index) {
  const int at[] = {index...};
  if (IsOwn) sim::mark_own_mbarrier(barrier);
  if (Mask) sim::tma_multicast(to, map, barrier, at, sizeof...(index), Mask);
  else sim::tma_load(to, map, barrier, at, sizeof...(index), 1);
}
template <int Mask>
void tma_fetch_im2col(sim::Address to, const TensorMap& map, sim::Address barrier, int c, int w, int h, int n, int dw, int dh) {
  const int at[] = {c, w, h, n}, offsets[] = {dw, dh};
  sim::tma_multicast(to, map, barrier, at, 4, Mask ? Mask : 1 << sim::cluster_rank(), offsets);
}
template <class... Indices> void tma_prefetch(const TensorMap&, Indices...) {}
inline void look_ahead(bool starts) { sim::now->looks_ahead = starts, sim::now->guess = 0; }
inline void keep_order() {}
template <class Pointer> void keep_value(Pointer) {}
template <bool Summed, class... Indices> void tma_store(const TensorMap& map, sim::Address from, Indices... index) {
  const int at[] = {index...};
  sim::tma_store(map, from, at, sizeof...(index), Summed);
}
template <int Pending> void tma_store_wait() { sim::tma_store_wait(Pending); }
template <int Pending> void tma_store_wait_read() { sim::tma_store_wait(Pending); }

// Exported files of version 1 call this too.
template <class Barriers> void init_ring(Barriers full, Barriers empty, int stages, int consumers) {
  for (int stage = 0; stage < stages; ++stage) mbarrier_init(full + stage, 1), mbarrier_init(empty + stage, consumers);
}

// Calling a kernel with the launcher's array of pointers to arguments. A tensor's has its bounds behind it.

namespace sim {

template <class T> struct Argument {
  static T from(void* slot) { return *(const T*)slot; }
};
template <class T> struct Argument<Pointer<T>> {
  static Pointer<T> from(void* slot) {
    char* const* const words = (char**)slot;
    if (is_same<T, typename Mutable<T>::type>()) expect_writes(words[1], words[2]);
    return {{words[0], words[1], words[2], nullptr}};
  }
};
template <class... Parameters> struct Call {
  Call(void (*kernel)(Parameters...), Parameters... arguments) { kernel(arguments...); }
};
template <class... Parameters> void invoke(void (*kernel)(Parameters...), void** arguments) {
  Call<Parameters...>{kernel, Argument<Parameters>::from(*arguments++)...};  // Braces fix the order.
}

}  // namespace sim
}  // namespace tl
