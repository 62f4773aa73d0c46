// The outputs and workspaces that a call has allocated. They hold garbage until it writes them.
#include "machine.h"

namespace tl::sim {
namespace {

constexpr int64_t MAX_BYTES = 64 << 20;  // Filling a larger tensor would commit pages that the kernel may never touch.

struct FreshTensor {
  const char* low;
  std::vector<bool> is_written;  // For each byte.
  bool has_unseen_writes = false;
};
thread_local std::vector<FreshTensor> fresh;

FreshTensor* fresh_tensor(const char* at, int bytes) {
  for (FreshTensor& tensor : fresh)
    if (tensor.low <= at && at + bytes <= tensor.low + tensor.is_written.size()) return &tensor;
  return nullptr;
}

}  // namespace

void note_initialised(const char* at, int bytes) {
  if (FreshTensor* const tensor = fresh_tensor(at, bytes)) std::fill_n(tensor->is_written.begin() + (at - tensor->low), bytes, true);
}

void note_unseen_writes(const char* at) {
  if (FreshTensor* const tensor = fresh_tensor(at, 1)) tensor->has_unseen_writes = true;
}

// After unseen writes only the pattern tells, and only where it is too long to be real data.
Sound sound_in_global(const char* at, int bytes) {
  const FreshTensor* const tensor = fresh_tensor(at, bytes);
  Sound sound = all_of(bytes);
  if (!tensor || (tensor->has_unseen_writes && bytes < 4)) return sound;
  const int unit = tensor->has_unseen_writes ? 4 : 1;
  for (int i = 0; i + unit <= bytes; i += unit)
    if (is_garbage(at + i, unit) && !tensor->is_written[at + i - tensor->low]) sound &= ~(all_of(unit) << i);
  return sound;
}

extern "C" void tl_sim_start_call() { fresh.clear(); }

extern "C" void tl_sim_allocated(char* low, int64_t bytes) {
  if (bytes > MAX_BYTES) return;
  make_garbage(low, bytes);
  fresh.push_back({low, std::vector<bool>(bytes)});
}

}  // namespace tl::sim
