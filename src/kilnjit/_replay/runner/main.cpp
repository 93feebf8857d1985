// Makes one captured call again and checks what it writes. call.h describes the call.
//
//   ./replay [--device N] [--rtol X] [--atol X]     exits with 0 if all outputs match
#include <kilnjit/detail/compare.h>
#include <unistd.h>

#include <algorithm>
#include <climits>
#include <fstream>
#include <memory>

#include "call.h"
#include "device.h"

namespace {

constexpr size_t kChunk = 4 << 20;

template <class Use>
void for_each_chunk(const char* path, size_t size, Use use) {
  std::ifstream file(path, std::ios::binary);
  std::vector<char> chunk(std::min(size, kChunk));
  for (size_t start = 0; start < size; start += kChunk) {
    const size_t count = std::min(kChunk, size - start);
    if (!file.read(chunk.data(), count)) fail(std::string(path) + " is missing or cut short");
    use(start, chunk.data(), count);
  }
}

bool matches(Device& device, const Output& output, char* address, double rtol, double atol) {
  const kilnjit::Decoder element(output.dtype);
  std::vector<char> actual(std::min(output.size, kChunk));
  kilnjit::Mismatch total;
  for_each_chunk(output.file, output.size, [&](size_t start, const char* expected, size_t count) {
    device.copy_out(kRegions[output.region], actual.data(), address + start, count);
    const kilnjit::Mismatch found = kilnjit::compare(expected, actual.data(), count, element, rtol, atol);
    if (!total.count) total = {0, start + found.first, found.expected, found.actual};
    total.count += found.count;
  });
  if (total.count)
    std::printf("%s: %llu elements differ; at byte %llu it is %.17g, not %.17g\n", output.name,
                static_cast<unsigned long long>(total.count), static_cast<unsigned long long>(total.first),
                total.actual, total.expected);
  return !total.count;
}

}  // namespace

int main(int count, char** words) {
  double index = 0, rtol = 0, atol = 0;
  for (int i = 1; i < count; i += 2) {
    const std::string flag = words[i];
    double* value = flag == "--device" ? &index : flag == "--rtol" ? &rtol : flag == "--atol" ? &atol : nullptr;
    char* end = nullptr;
    if (!value || i + 1 == count || (*value = std::strtod(words[i + 1], &end)) < 0 || *end)
      return std::fprintf(stderr, "usage: %s [--device N] [--rtol X] [--atol X]\n", words[0]), 2;
  }
  char self[PATH_MAX] = {};
  if (readlink("/proc/self/exe", self, sizeof self - 1) < 0 || (*std::strrchr(self, '/') = 0, chdir(self)))
    fail("its own folder cannot be found");

  std::unique_ptr<Device> device;
  if (kDevice == On::gpu) device = std::make_unique<Gpu>(index);
  if (kDevice == On::npu) device = std::make_unique<Npu>(index);
  if (kDevice == On::host) device = std::make_unique<Device>();
  device->load();

  std::vector<char*> addresses;
  for (const Region& region : kRegions) {
    addresses.push_back(device->place(region));
    for_each_chunk(region.file, region.size, [&](size_t start, const char* bytes, size_t size) {
      device->copy_in(region, addresses.back() + start, bytes, size);
    });
  }

  std::vector<void*> arguments;
  for (const Argument& argument : kArguments) {
    void* slot = std::aligned_alloc(128, (argument.packed.size() + 127) / 128 * 128);
    std::memcpy(slot, argument.packed.data(), argument.packed.size());
    char* address = argument.region < 0 ? nullptr : addresses[argument.region] + argument.offset;
    if (argument.is_stream) std::memcpy(slot, &device->stream, sizeof(void*));
    if (address) std::memcpy(slot, &address, sizeof address);
    if (!argument.map.shape.empty()) static_cast<Gpu&>(*device).encode(slot, argument.map, address);
    arguments.push_back(slot);
  }

  std::vector<char> result(kResultSize + 16);
  device->synchronize();
  try {
    device->call(arguments.data(), result.data());
  } catch (const std::exception& error) {
    fail(std::string("the call threw: ") + error.what());
  }
  device->synchronize();

  const kilnjit::Mismatch other =
      kilnjit::compare(kResult.data(), result.data(), kResult.size(), kilnjit::Decoder(kResultDtype), rtol, atol);
  if (other.count) std::printf("the result is %.17g, not %.17g\n", other.actual, other.expected);
  bool right = !other.count;
  for (const Output& output : kOutputs)
    right &= matches(*device, output, addresses[output.region] + output.start, rtol, atol);
  std::puts(!right ? "MISMATCH" : kHasOutputs ? "OK: all outputs match" : "OK: it ran, but no outputs were recorded");
  for (void* slot : arguments) std::free(slot);
  return !right;
}
