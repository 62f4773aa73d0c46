// What simulated kernels call in the simulator's runtime library.
#pragma once

#include <tl/types.h>

namespace tl::sim {

struct Dim3 {
  uint32_t x, y, z;
};

// Stands for the line that first read an unwritten register, or is 0 for a value that is not garbage.
using Origin = uint8_t;
// Where a vector that holds garbage is moved, a bit for each of its bytes that is none.
using Sound = uint32_t;

// The running thread's view of the machine.
struct Registers {
  Dim3 thread_index, block_index, block_size, grid_size;
  char* shared;
  int line;  // Of the generated source.
  uint64_t shadow_offset;
  const char *watched_low, *watched_high;  // Around the registers that a wgmma or a load may still be writing.
  Origin garbage, named_garbage;  // Of what this statement has read, and of what an earlier one gave a name.
  int garbage_line;
  bool looks_ahead;  // For an iteration that may never come, so it may read what nothing wrote.
  Origin guess;  // Of such a read. What the look-ahead then stores is garbage.
};
extern Registers* now;

// A pointer with the bounds and the name of its buffer.
struct Address {
  char* at;
  const char* low;
  const char* high;
  const char* name;  // Null for global memory.
  int alias;  // Which tensor from T.make_tensor this is, or 0.
};

enum class Element { f16, bf16, e4m3, e5m2, tf32, s8, u8 };

[[noreturn]] void fail(const char* format, ...) __attribute__((format(printf, 1, 2)));

float decode(Format format, uint32_t bits);
uint32_t encode(Format format, float value);

void declare_registers(void* registers, int bytes);
void point_at_registers(void* registers, int bytes, bool forgets_garbage);
Sound read_registers(const void* registers, int bytes, int element_bytes);
void write_registers(void* registers, const void* from, int bytes, Sound sound = 0);
void finish_assignment(void* element, int bytes);
void make_garbage(void* data, int bytes);
[[noreturn]] void fail_on_register(int64_t index, int count);

// Lives for one turn of a loop over a thread's own iterations of T.Parallel.
struct Iteration {
  enum Kind { access, update };  // In an update, the iteration has already read what it stores to.
  Iteration(bool is_first, Kind kind);
  ~Iteration();
};

void expect_writes(const char* low, const char* high);
int alias_of(const void* variable);
void fence_device();

Sound load(void* to, Address from, int bytes);
void load_into_registers(void* registers, Address from, int bytes);
enum class Write { plain, atomic, nibble };
void store(Address to, const void* from, int bytes, Write kind = Write::plain, Sound sound = 0);
void store_in_block(Address to, const void* from, int bytes, int rank, Sound sound);
void copy_async(Address to, Address from, int bytes, bool exists);
void commit_copies();
void await_copies(int pending);

void barrier(int id, int threads, bool waits, bool* any = nullptr);  // With 0 threads, all that are alive.
int cluster_rank();
void cluster_arrive(bool publishes);
void cluster_wait();
void fence_mbarrier_init();
void cluster_barrier();
void grid_barrier();
void sync_warp(uint32_t mask);
void spin();
uint32_t shuffle(Shuffle kind, uint32_t word, int lane, int width, uint32_t mask);
void change_registers(int count, bool grows);

void load_matrices(void* to, Address row, int count, bool transposed);
void store_matrices(Address row, const void* from);
void mma(void* d, const void* a, const void* b, Element a_type, Element b_type);

struct Wgmma {
  int n;
  Element a_type, b_type;
  bool transpose_a, transpose_b, accumulate;
  uint64_t a, b;
};
void wgmma(const Wgmma& instruction, void* d, const void* a_registers);
void wgmma_fence();
void wgmma_commit();
void wgmma_wait(int pending);

void fence_proxy_async();
void mbarrier_init(Address barrier, int arrivals);
void mbarrier_arrive(Address barrier, int rank, int expected_bytes);  // Rank -1 is this block.
void mbarrier_arrive_after_copies(Address barrier);
void mbarrier_complete(Address barrier, int rank, int bytes);
void mbarrier_expect(Address barrier, int bytes);
void mark_own_mbarrier(Address barrier);
void mbarrier_wait(Address barrier, int parity);
void tma_load(Address to, const TensorMap& map, Address barrier, const int* at, int rank, int blocks);
void tma_multicast(Address to, const TensorMap& map, Address barrier, const int* at, int rank, uint32_t mask,
                   const int* im2col_offsets = nullptr);
void tma_store(const TensorMap& map, Address from, const int* at, int rank, bool is_summed);
void tma_store_commit();
void tma_store_wait(int pending);

}  // namespace tl::sim
