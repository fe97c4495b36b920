// Autograd asks C++ about the streams of a tensor's device, and a CPU build of torch has no answer for CUDA.
// This library gives one. It must be loaded before `import torch`, which asks once and keeps the answer.
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <cstdlib>

namespace at {

// Each device has one stream, on which all work is done at once.
struct IdleStreams final : c10::impl::NoOpDeviceGuardImpl<kCUDA> {
  DeviceIndex deviceCount() const noexcept override { return 4; }
  Device getDevice() const override {
    const char* local_rank = std::getenv("LOCAL_RANK");
    return {kCUDA, static_cast<DeviceIndex>(local_rank ? std::atoi(local_rank) : 0)};
  }
  Device exchangeDevice(Device device) const override { return device; }

  c10::Stream getDefaultStream(Device device) const override { return c10::Stream(c10::Stream::DEFAULT, device); }
  c10::Stream getStream(Device device) const noexcept override { return getDefaultStream(device); }
  c10::Stream exchangeStream(c10::Stream stream) const noexcept override { return stream; }

  bool queryEvent(void*) const override { return true; }
  void record(void**, const c10::Stream&, const DeviceIndex, const c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
};
C10_REGISTER_GUARD_IMPL(CUDA, IdleStreams);

struct ReadyDriver final : CUDAHooksInterface {
  explicit ReadyDriver(CUDAHooksArgs) {}
  bool isBuilt() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  void init() const override {}
};
C10_REGISTER_CLASS(CUDAHooksRegistry, CUDAHooks, ReadyDriver)

}  // namespace at
