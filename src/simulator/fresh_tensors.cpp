// The outputs and workspaces that a call has allocated. They hold garbage until it writes them.
#include "machine.h"

namespace tl::sim {
namespace {

constexpr int64_t MAX_BYTES = 64 << 20;  // Filling a larger tensor would commit pages that the kernel may never touch.

struct FreshTensor {
  const char* low;
  std::vector<bool> is_written;  // For each byte.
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

// External code writes unseen, so the pattern must be there too.
bool is_uninitialised(const char* at, int bytes) {
  const FreshTensor* const tensor = fresh_tensor(at, bytes);
  if (!tensor || !holds_garbage(at, bytes)) return false;
  const auto first = tensor->is_written.begin() + (at - tensor->low);
  return std::find(first, first + bytes, false) != first + bytes;
}

extern "C" void tl_sim_start_call() { fresh.clear(); }

extern "C" void tl_sim_allocated(char* low, int64_t bytes) {
  if (bytes > MAX_BYTES) return;
  make_garbage(low, bytes);
  fresh.push_back({low, std::vector<bool>(bytes)});
}

}  // namespace tl::sim
