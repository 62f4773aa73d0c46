// mbarriers, tensor maps and the copy engine.
#include <array>

#include "machine.h"

namespace tl::sim {
namespace {

// Values of the driver's CUtensorMapDataType.
enum DataType { UINT8 = 0, UINT16 = 1, UINT32 = 2, UINT64 = 4, FLOAT16 = 6, FLOAT32 = 7, BFLOAT16 = 9 };

struct Map {
  char* base;
  uint64_t strides[5];  // In bytes; the first is the element's size.
  uint32_t shape[5], box[5];
  int rank, swizzle, type;
  // In im2col mode the box is {channels, pixels, 1, 1}. These are for W and H.
  bool is_im2col;
  int8_t lower[2], upper[2], steps[2];

  int64_t last_base(int axis) const { return int64_t(shape[1 + axis]) - 1 + upper[axis]; }

  const char* end() const {
    const char* last = base;
    for (int dim = 0; dim < rank; ++dim) last += (shape[dim] - 1) * strides[dim];
    return last + strides[0];
  }

  int bytes() const {
    int total = strides[0];
    for (int dim = 0; dim < rank; ++dim) total *= box[dim];
    return total;
  }
};
static_assert(sizeof(Map) <= sizeof(TensorMap));
using Point = std::array<int, 5>;

// The coordinates of each pixel that an im2col load reads. The filter's base walks the bounding box, W first, then H,
// then on to the next image, and the offsets are added to it.
std::vector<Point> pixels_of(const Map& map, Point base, const int* offsets) {
  for (int axis = 0; axis < 2; ++axis) {
    if (base[1 + axis] < map.lower[axis] || base[1 + axis] > map.last_base(axis)) fail("An im2col load starts outside its bounding box");
    if (offsets[axis] < 0 || offsets[axis] > 255) fail("An im2col offset must be from 0 to 255");
  }
  std::vector<Point> pixels;
  while (pixels.size() < map.box[1]) {
    pixels.push_back({base[0], base[1] + offsets[0], base[2] + offsets[1], base[3]});
    int axis = 0;
    for (; axis < 2 && (base[1 + axis] += map.steps[axis]) > map.last_base(axis); ++axis) base[1 + axis] = map.lower[axis];
    base[3] += axis == 2;
  }
  return pixels;
}

// Call `visit(offset in shared memory, address or null, bytes inside the tensor)` for each 16 bytes of a box.
// `origins` has its corner, or in im2col mode each of its pixels.
template <class Visit> void for_chunks(const Map& map, const std::vector<Point>& origins, int start, Visit visit) {
  const int size = map.strides[0], each = map.bytes() / origins.size();
  for (int offset = 0; offset < map.bytes(); offset += 16) {
    const Point& at = origins[offset / each];
    char* address = map.base;
    int64_t inside = 16;
    for (int dim = 0, rest = offset % each / size; dim < map.rank; rest /= map.box[dim++]) {
      const int64_t index = int64_t(at[dim]) + rest % map.box[dim];
      if (index < 0 || index >= map.shape[dim]) inside = 0;
      if (dim == 0) inside = std::min(inside, (map.shape[0] - index) * size);
      address += index * int64_t(map.strides[dim]);
    }
    visit(swizzled(start + offset, map.swizzle), address, int(std::max(inside, 0l)));
  }
}

std::vector<Point> check_transfer(const Map& map, const Address& tile, const int* at, int rank, const int* offsets = nullptr) {
  if (map.is_im2col != bool(offsets)) fail("A TMA transfer has another mode than its tensor map");
  if (rank != map.rank) fail("TMA got %d coordinates for a tensor of rank %d", rank, map.rank);
  if (int64_t(at[0]) * int64_t(map.strides[0]) % 16) fail("A TMA box must start at a multiple of 16 bytes in its row");
  if ((tile.at - now->shared) % 128) fail("The shared tile of a TMA transfer is misaligned");
  check_bounds(tile, map.bytes(), "TMA transfer");
  Point point{};
  std::copy_n(at, rank, point.begin());
  return offsets ? pixels_of(map, point, offsets) : std::vector{point};
}

Mbarrier& mbarrier_at(Block& block, int offset) {
  if (!block.alive) fail("An mbarrier is signalled in a block that has already ended");
  const auto found = block.mbarriers.find(offset);
  if (found == block.mbarriers.end()) fail("An mbarrier is used before it is initialised");
  const Event& setup = found->second.initialised;
  if (machine->checks_races && !is_ordered(setup, self().actor()))
    fail("Race on an mbarrier: a barrier is missing between\nits initialisation @%d@\nand a use by thread %d @%d@", setup.line, self().index, now->line);
  return found->second;
}

void flip_if_complete(Mbarrier& barrier) {
  if (barrier.pending || barrier.bytes) return;
  barrier.pending = barrier.expected;
  ++barrier.phase, ++machine->changes;
  join(barrier.completed, barrier.arriving);
  barrier.completed.resize(std::max<size_t>(barrier.completed.size(), barrier.agent + 1));
  barrier.completed[barrier.agent] = barrier.phase;
  wake(barrier.waiting);
}

void add_elements(char* to, const char* from, int bytes, int type) {
  const Format format = type == FLOAT16 ? Format::f16 : Format::bf16;
  for (int i = 0; type == FLOAT32 && i < bytes / 4; ++i) ((float*)to)[i] += ((const float*)from)[i];
  for (int i = 0; type == UINT32 && i < bytes / 4; ++i) ((uint32_t*)to)[i] += ((const uint32_t*)from)[i];
  for (int i = 0; type == UINT64 && i < bytes / 8; ++i) ((uint64_t*)to)[i] += ((const uint64_t*)from)[i];
  for (int i = 0; (type == FLOAT16 || type == BFLOAT16) && i < bytes / 2; ++i)
    ((uint16_t*)to)[i] = encode(format, decode(format, ((uint16_t*)to)[i]) + decode(format, ((const uint16_t*)from)[i]));
}

}  // namespace

void mbarrier_init(Address address, int arrivals) {
  check_bounds(address, 8, "mbarrier");
  Mbarrier& barrier = self().block->mbarriers[address.at - now->shared] = {};
  barrier.expected = barrier.pending = arrivals;
  barrier.initialised = self().actor().event;
  barrier.agent = self().block->cluster->agents++;
}

void mbarrier_arrive(Address address, int rank, int expected_bytes) {
  check_bounds(address, 8, "mbarrier");
  Mbarrier& barrier = mbarrier_at(rank < 0 ? *self().block : block_of_cluster(rank), address.at - now->shared);
  if (!barrier.pending--) fail("An mbarrier gets more arrivals in one phase than it was initialised for");
  barrier.bytes += expected_bytes;
  barrier.is_of_ring |= expected_bytes > 0;  // A program's own TMA copy announces its bytes without arriving.
  self().release(barrier.arriving);
  flip_if_complete(barrier);
}

void mbarrier_complete(Address address, int rank, int bytes) {
  check_bounds(address, 8, "mbarrier");
  Mbarrier& barrier = mbarrier_at(block_of_cluster(rank), address.at - now->shared);
  barrier.bytes -= bytes;
  self().release(barrier.arriving);
  flip_if_complete(barrier);
}

void mbarrier_expect(Address address, int bytes) {
  check_bounds(address, 8, "mbarrier");
  mbarrier_at(*self().block, address.at - now->shared).bytes += bytes;
}

void mark_own_mbarrier(Address address) {
  check_bounds(address, 8, "mbarrier");
  mbarrier_at(*self().block, address.at - now->shared).is_own = true;
}

void mbarrier_wait(Address address, int parity) {
  check_bounds(address, 8, "mbarrier");
  Mbarrier& barrier = mbarrier_at(*self().block, address.at - now->shared);
  while (barrier.phase % 2 == uint32_t(parity & 1)) {
    barrier.waiting.push_back(&self());
    block_until_woken("an mbarrier");
  }
  join(self().clock, barrier.completed);
  self().has_waited = true;
}

void tma_load(Address to, const TensorMap& opaque, Address barrier, const int* at, int rank, int blocks) {
  tma_multicast(to, opaque, barrier, at, rank, blocks == 1 ? 1 << cluster_rank() : (1 << blocks) - 1);
}

void tma_multicast(Address to, const TensorMap& opaque, Address barrier, const int* at, int rank, uint32_t mask, const int* offsets) {
  const Map map = *(const Map*)&opaque;
  const auto origins = check_transfer(map, to, at, rank, offsets);
  Thread* const issuer = &self();
  const int start = to.at - now->shared, barrier_offset = barrier.at - now->shared;
  for (int i = 0; mask >> i; ++i) {
    if (!(mask >> i & 1)) continue;
    Block* const block = &block_of_cluster(i);
    machine->transfers.push_back({block, start, map.bytes(), now->line, [=, line = now->line, at_issue = issuer->clock] {
      now = issuer;
      if (!block->alive) fail("A block ends while a TMA load into `%s` is under way, which started @%d@", to.name, line);
      Mbarrier& done = mbarrier_at(*block, barrier_offset);
      const Actor engine{{done.agent, done.phase + 1, line}, &at_issue, issuer, true};
      for_chunks(map, origins, start, [&](int offset, const char* address, int inside) {
        check_loads_ended(*block, offset, 16, engine, done.is_of_ring && !done.is_own);
        // A multicast reads once, but ends at each block's own barrier.
        if (inside) note_global_read(address, inside, engine, 0, mask & (mask - 1) ? Read::unrecorded : Read::plain);
        const Sound sound = (inside ? sound_in_global(address, inside) : 0) | (all_of(16) & ~all_of(inside));
        note_write(*block, offset, 16, engine, Write::plain, false, sound == all_of(16) ? 0 : origin_at(line), sound);
        memset(block->shared + offset, 0, 16);
        if (inside) memcpy(block->shared + offset, address, inside);
      });
      done.bytes -= map.bytes();
      flip_if_complete(done);
    }});
  }
}

void tma_store(const TensorMap& opaque, Address from, const int* at, int rank, bool is_summed) {
  const Map map = *(const Map*)&opaque;
  const auto origins = check_transfer(map, from, at, rank);
  if (*std::min_element(at, at + rank) < 0) fail("A TMA store cannot start at a negative index");
  expect_writes(map.base, map.end());
  self().stores.back().push_back([=, line = now->line, at_issue = self().clock, time = ++machine->time] {
    Actor actor = self().actor();
    actor.event.line = line, actor.clock = &at_issue, actor.is_engine = true, actor.issued_at = time;
    for_chunks(map, origins, from.at - now->shared, [&](int offset, char* address, int inside) {
      if (!inside) return;
      const char* const chunk = now->shared + offset;
      const Origin garbage = note_read(*self().block, offset, 16, actor);
      if (garbage && sound_in_shared(*self().block, offset, inside) != all_of(inside)) fail_on_garbage(garbage, "reaches global memory", line);
      char value[16];
      memcpy(value, is_summed ? address : chunk, inside);
      if (is_summed) add_elements(value, chunk, inside, map.type);
      note_global_write(address, value, inside, actor, 0, is_summed ? Write::atomic : Write::plain);
      memcpy(address, value, inside);
    });
  });
  ++self().clock[self().agent];  // What the thread does next is not ordered before the store.
}

void tma_store_commit() { self().stores.emplace_back(); }

void tma_store_wait(int pending) {
  for (auto& groups = self().stores; int(groups.size()) > pending + 1; groups.pop_front())
    for (const auto& land : groups.front()) land();
}

// Stands in for cuTensorMapEncodeTiled, and refuses what its documentation forbids.
extern "C" int tl_sim_encode_tensor_map(Map* map, int type, uint32_t rank, char* base, const uint64_t* shape, const uint64_t* strides,
                                        const uint32_t* box, const uint32_t*, int, int swizzle, int, int) {
  const uint64_t size = type == UINT8 ? 1 : type == UINT64 ? 8 : type == UINT32 || type == FLOAT32 ? 4 : 2;
  *map = {base, {size}, {}, {}, int(rank), swizzle ? 16 << swizzle : 0, type};
  bool is_valid = rank >= 1 && rank <= 5 && uint64_t(base) % 16 == 0 && box[0] * size % 16 == 0;
  is_valid &= !swizzle || box[0] * size == uint64_t(map->swizzle);
  for (uint32_t dim = 0; is_valid && dim < rank; ++dim) {
    map->shape[dim] = shape[dim], map->box[dim] = box[dim];
    if (dim) map->strides[dim] = strides[dim - 1];
    is_valid = shape[dim] >= 1 && shape[dim] < 1ul << 32 && box[dim] >= 1 && box[dim] <= 256;
    is_valid &= !dim || (strides[dim - 1] % 16 == 0 && strides[dim - 1] < 1ul << 40);
  }
  return !is_valid;
}

// The same for cuTensorMapEncodeIm2col, with tensors of rank 4.
extern "C" int tl_sim_encode_im2col_map(Map* map, int type, uint32_t rank, char* base, const uint64_t* shape, const uint64_t* strides,
                                        const int* lower, const int* upper, uint32_t channels, uint32_t pixels, const uint32_t* steps,
                                        int, int swizzle, int, int) {
  const uint32_t box[] = {channels, 1, 1, 1};
  if (rank != 4 || tl_sim_encode_tensor_map(map, type, rank, base, shape, strides, box, steps, 0, swizzle, 0, 0)) return 1;
  map->is_im2col = true, map->box[1] = pixels;
  bool is_valid = pixels >= 1 && pixels <= 1024 && steps[3] == 1;
  for (int axis = 0; axis < 2; ++axis) {
    map->lower[axis] = lower[axis], map->upper[axis] = upper[axis], map->steps[axis] = steps[1 + axis];
    is_valid &= map->lower[axis] == lower[axis] && map->upper[axis] == upper[axis] && lower[axis] <= map->last_base(axis);
    is_valid &= steps[1 + axis] >= 1 && steps[1 + axis] <= 8;
  }
  return !is_valid;
}

}  // namespace tl::sim
