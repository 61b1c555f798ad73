// Gives a PyTorch that was built for the CPU an "xpu" device on a real SYCL runtime. Its streams are
// in-order queues, its events are barriers and its allocator reuses memory at once, as in PyTorch's own.
// It has no kernels: the CPU stands in for each, and waits for the stream.
#include <ATen/EmptyTensor.h>
#include <ATen/detail/XPUHooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <torch/library.h>

#include <list>
#include <sycl/sycl.hpp>

namespace {

using c10::Device, c10::DeviceIndex, c10::Stream, at::Tensor;

const Device gpu{c10::kXPU, 0};
thread_local c10::StreamId current;
thread_local bool in_kernel;
std::atomic<long> streams, host_bytes;

sycl::queue &queue_of(c10::StreamId id) {
    static auto *queues = new std::array<std::optional<sycl::queue>, 32>;
    static std::mutex making;
    std::lock_guard held(making);
    auto &queue = queues->at(id);
    return queue ? *queue : queue.emplace(sycl::property::queue::in_order{});
}

bool has_ended(const sycl::event &e) { return e.get_info<sycl::info::event::command_execution_status>() == sycl::info::event_command_status::complete; }

struct Block {
    void *address;
    size_t size;
    c10::StreamId stream;
    std::set<c10::StreamId> users{};
    std::vector<sycl::event> uses{};
    bool free = false;
};

struct Allocator : c10::Allocator {
    static inline std::mutex lock;
    static inline auto *blocks = new std::list<Block>;

    static void release(void *block) {
        std::lock_guard held(lock);
        auto *b = static_cast<Block *>(block);
        for (auto user : std::exchange(b->users, {})) b->uses.push_back(queue_of(user).ext_oneapi_submit_barrier());
        b->free = true;
    }
    static void note_use(const c10::DataPtr &data, Stream stream) {
        std::lock_guard held(lock);
        static_cast<Block *>(data.get_context())->users.insert(stream.id());
    }
    c10::DataPtr allocate(size_t size) override {
        std::lock_guard held(lock);
        auto b = std::ranges::find_if(*blocks, [&](Block &b) { return b.free && b.size == size && b.stream == current && std::ranges::all_of(b.uses, has_ended); });
        if (b == blocks->end()) b = blocks->insert(b, {sycl::malloc_device(size + 1, queue_of(current)), size, current});
        b->free = false, b->uses.clear();
        return {b->address, &*b, release, gpu};
    }
    void copy_data(void *to, const void *from, size_t size) const override { queue_of(current).memcpy(to, from, size); }
} allocator;

struct Guard : c10::impl::DeviceGuardImplInterface {
    static Stream stream(c10::StreamId id) { return Stream{Stream::UNSAFE, gpu, id}; }
    static sycl::event &as_event(void *event) { return *static_cast<sycl::event *>(event); }

    c10::DeviceType type() const override { return c10::kXPU; }
    DeviceIndex deviceCount() const noexcept override { return 1; }
    Device exchangeDevice(Device) const override { return gpu; }
    Device getDevice() const override { return gpu; }
    void setDevice(Device) const override {}
    void uncheckedSetDevice(Device) const noexcept override {}
    Stream getStream(Device) const override { return stream(current); }
    Stream getNewStream(Device, int) const override { return stream(1 + streams++ % 15); }
    Stream getStreamFromGlobalPool(Device, bool) const override { return stream(16 + streams++ % 16); }
    Stream exchangeStream(Stream s) const override { return stream(std::exchange(current, s.id())); }
    void *getStreamNativeHandle(const Stream s) const override { return &queue_of(s.id()); }
    void synchronizeStream(const Stream &s) const override { queue_of(s.id()).wait(); }
    void destroyEvent(void *event, const DeviceIndex) const noexcept override { delete static_cast<sycl::event *>(event); }
    void record(void **event, const Stream &s, const DeviceIndex, const c10::EventFlag) const override {
        destroyEvent(std::exchange(*event, new sycl::event(queue_of(s.id()).ext_oneapi_submit_barrier())), 0);
    }
    void block(void *event, const Stream &s) const override { queue_of(s.id()).ext_oneapi_submit_barrier({as_event(event)}); }
    bool queryEvent(void *event) const override { return has_ended(as_event(event)); }
    void recordDataPtrOnStream(const c10::DataPtr &data, const Stream &s) const override { Allocator::note_use(data, s); }
};

C10_REGISTER_GUARD_IMPL(XPU, Guard)

const c10::DispatchKeySet keys{c10::DispatchKey::XPU};

#define OPTIONS std::optional<at::ScalarType> type, std::optional<at::Layout>, std::optional<Device>, std::optional<bool>

Tensor empty(at::IntArrayRef size, OPTIONS, std::optional<at::MemoryFormat> format) {
    return at::detail::empty_generic(size, &allocator, keys, c10::dtype_or_default(type), format);
}

Tensor empty_strided(at::IntArrayRef size, at::IntArrayRef strides, OPTIONS) {
    return at::detail::empty_strided_generic(size, strides, &allocator, keys, c10::dtype_or_default(type));
}

// Returns a tensor's likeness on the host, with its gaps.
Tensor mirror(const Tensor &x) {
    if (x.is_cpu()) return x;
    Tensor copy = at::detail::empty_strided_cpu(x.sizes(), x.strides(), x.scalar_type());
    queue_of(current).memcpy(copy.data_ptr(), x.data_ptr(), copy.storage().nbytes()).wait();
    return copy;
}

Tensor &copy(Tensor &to, const Tensor &from, bool) {
    if (to.numel() == 0) return to;
    if (to.is_xpu() && from.is_xpu() && to.is_contiguous() && from.is_contiguous() && to.dtype() == from.dtype() && to.sizes() == from.sizes()) {
        queue_of(current).memcpy(to.data_ptr(), from.data_ptr(), to.nbytes());
        return to;
    }
    if (!in_kernel && (to.is_cpu() || from.is_cpu())) host_bytes += to.nbytes();
    Tensor result = mirror(to).copy_(mirror(from));
    if (to.is_xpu()) queue_of(current).memcpy(to.data_ptr(), result.data_ptr(), result.storage().nbytes()).wait();
    return to;
}

// Only a kernel's empty output is ever resized.
Tensor resize_and_copy(const Tensor &from, const Tensor &to) {
    if (to.sizes() != from.sizes()) {
        auto *impl = to.unsafeGetTensorImpl();
        impl->set_storage_keep_dtype(empty(from.sizes(), to.scalar_type(), {}, {}, {}, {}).storage());
        impl->set_sizes_contiguous(from.sizes());
    }
    return copy(const_cast<Tensor &>(to), from, false);
}

void kernel(const c10::OperatorHandle &op, torch::jit::Stack *stack) {
    bool before = std::exchange(in_kernel, true);
    at::native::cpu_fallback(op, stack, true);
    in_kernel = before;
}

void record_stream(Tensor &x, Stream stream) { Allocator::note_use(x.storage().data_ptr(), stream); }

TORCH_LIBRARY_IMPL(aten, XPU, m) {
    m.impl("empty.memory_format", empty);
    m.impl("empty_strided", empty_strided);
    m.impl("copy_", copy);
    m.impl("_copy_from_and_resize", resize_and_copy);
    m.impl("record_stream", record_stream);
    m.impl("as_strided", at::native::as_strided_tensorimpl);
    m.impl("view", at::native::view);
    m.impl("view_as_real", at::native::view_as_real);
    m.impl("_reshape_alias", at::native::_reshape_alias);
}

TORCH_LIBRARY_IMPL(_, XPU, m) { m.fallback(torch::CppFunction::makeFromBoxedFunction<kernel>()); }

} // namespace

// Autograd looks for the accelerator here.
namespace at {
struct XPUHooks : XPUHooksInterface {
    void init() const override {}
    bool isBuilt() const override { return true; }
    bool hasPrimaryContext(DeviceIndex) const override { return true; }
};
REGISTER_XPU_HOOKS(XPUHooks);
} // namespace at

extern "C" {
long current_stream() { return current; }
void set_stream(long id) { current = id; }
long copied_to_or_from_host() { return host_bytes; } // in bytes, by any but a kernel
}
