// What torch accepts only from native code: a device's allocators, its hooks and its guard.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/impl/FakeGuardImpl.h>

#include <bit>
#include <cstring>
#include <map>
#include <mutex>

struct Usage {
  int64_t used = 0, peak = 0, capacity = 1 << 30, allocations = 0;
};

extern "C" {
Usage device_usage, pinned_usage;
}

namespace {

constexpr auto kType = c10::DeviceType::PrivateUse1;

template <bool Pinned>
struct Pool final : c10::Allocator {
  static inline std::mutex mutex;
  static inline auto& blocks = *new std::map<const char*, int64_t>;  // never destroyed: tensors may outlive it
  static constexpr Usage& usage = Pinned ? pinned_usage : device_usage;

  c10::DataPtr allocate(size_t asked) override {
    const c10::Device device = Pinned ? c10::Device(c10::kCPU) : c10::Device(kType, 0);
    if (asked == 0) return {nullptr, device};
    const int64_t size = Pinned ? std::bit_ceil(asked) : asked;  // as CUDA's host allocator rounds
    std::lock_guard lock(mutex);
    TORCH_CHECK_WITH(OutOfMemoryError, size <= usage.capacity - usage.used, "Device out of memory: ", size, " bytes");
    auto* data = static_cast<char*>(std::aligned_alloc(64, (size + 63) / 64 * 64));
    std::memset(data, 0xff, size);  // NaN, for whoever reads it before it is written
    blocks[data] = size;
    usage.used += size;
    usage.peak = std::max(usage.peak, usage.used);
    usage.allocations++;
    return {data, data, release, device};
  }

  static void release(void* data) {
    std::lock_guard lock(mutex);
    const int64_t size = blocks.extract(static_cast<char*>(data)).mapped();
    usage.used -= size;
    std::memset(data, 0xff, size);
    std::free(data);
  }

  static bool holds(const char* data) {
    std::lock_guard lock(mutex);
    auto block = blocks.upper_bound(data);
    if (block == blocks.begin()) return false;
    --block;
    return data < block->first + block->second;
  }

  void copy_data(void* to, const void* from, size_t size) const override { std::memcpy(to, from, size); }
};

Pool<false> device_pool;
Pool<true> pinned_pool;

struct Hooks final : at::PrivateUse1HooksInterface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  at::Generator getNewGenerator(c10::DeviceIndex) const override { return at::detail::createCPUGenerator(); }
  bool isPinnedPtr(const void* data) const override { return Pool<true>::holds(static_cast<const char*>(data)); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_pool; }

  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t size) const override {
    auto data = device_pool.allocate(size);
    if (size && storage.nbytes()) std::memcpy(data.get(), storage.data(), std::min(size, storage.nbytes()));
    storage.set_data_ptr_noswap(std::move(data));
    storage.set_nbytes(size);
  }
};

}  // namespace

extern "C" void register_device() {
  c10::SetAllocator(kType, &device_pool);
  c10::impl::DeviceGuardImplRegistrar(kType, new c10::impl::FakeGuardImpl<kType>);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
}

// As cudaHostRegister and cudaHostUnregister.
extern "C" void pin(const char* data, int64_t size) {
  std::lock_guard lock(Pool<true>::mutex);
  Pool<true>::blocks[data] = size;
}

extern "C" void unpin(const char* data) {
  std::lock_guard lock(Pool<true>::mutex);
  Pool<true>::blocks.erase(data);
}

// For second_device.py. Views of the tensor then have that index too.
extern "C" void set_index(c10::TensorImpl* tensor, int index) {
  c10::Storage storage = tensor->storage();
  storage.mutable_data_ptr().unsafe_set_device(c10::Device(kType, index));
  tensor->set_storage_keep_dtype(storage);
}
