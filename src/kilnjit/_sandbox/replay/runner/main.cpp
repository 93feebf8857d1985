// Repeats one captured function call or kernel launch, and checks what it writes. call.h describes the call.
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

constexpr size_t kChunkBytes = 4 << 20;
constexpr size_t kArgumentAlignment = 128;  // The largest alignment that a captured argument can need.
constexpr size_t kResultSlackBytes = 16;

struct Options {
  double device_index = 0;
  double rtol = 0;
  double atol = 0;
};

bool parse_options(int argc, char** argv, Options& options) {
  for (int i = 1; i < argc; i += 2) {
    const std::string flag = argv[i];
    double* value = nullptr;
    if (flag == "--device") value = &options.device_index;
    if (flag == "--rtol") value = &options.rtol;
    if (flag == "--atol") value = &options.atol;
    if (!value || i + 1 == argc) return false;
    char* end = nullptr;
    *value = std::strtod(argv[i + 1], &end);
    if (*value < 0 || *end != '\0') return false;
  }
  return true;
}

// Changes to the executable's folder, since the paths in call.h are relative to it. Returns false on failure.
bool enter_own_folder() {
  char path[PATH_MAX] = {};
  if (readlink("/proc/self/exe", path, sizeof path - 1) < 0) return false;
  char* last_slash = std::strrchr(path, '/');
  *last_slash = '\0';
  return chdir(path) == 0;
}

std::unique_ptr<Device> open_device(int index) {
  if (kDevice == On::gpu) return std::make_unique<Gpu>(index);
  if (kDevice == On::npu) return std::make_unique<Npu>(index);
  return std::make_unique<Device>();
}

// Reads a file in chunks, and calls use(offset, bytes, size) for each.
template <class Use>
void for_each_chunk(const char* path, size_t size, Use use) {
  std::ifstream file(path, std::ios::binary);
  std::vector<char> chunk(std::min(size, kChunkBytes));
  for (size_t start = 0; start < size; start += kChunkBytes) {
    const size_t count = std::min(kChunkBytes, size - start);
    if (!file.read(chunk.data(), count)) fail(std::string(path) + " is missing or cut short");
    use(start, chunk.data(), count);
  }
}

// Fills each region from its file, and returns the regions' addresses.
std::vector<char*> load_regions(Device& device) {
  std::vector<char*> addresses;
  for (const Region& region : kRegions) {
    char* address = device.place(region);
    for_each_chunk(region.file, region.size, [&](size_t start, const char* bytes, size_t size) {
      device.copy(region, Direction::to_device, address + start, bytes, size);
    });
    addresses.push_back(address);
  }
  return addresses;
}

// Returns a copy of an argument, patched with this process's stream or addresses. The caller frees the copy.
void* pack_argument(Device& device, const Argument& argument, const std::vector<char*>& region_addresses) {
  const size_t padded_size =
      (argument.packed.size() + kArgumentAlignment - 1) / kArgumentAlignment * kArgumentAlignment;
  void* slot = std::aligned_alloc(kArgumentAlignment, padded_size);
  std::memcpy(slot, argument.packed.data(), argument.packed.size());
  char* address = argument.region < 0 ? nullptr : region_addresses[argument.region] + argument.offset;
  if (argument.is_stream) std::memcpy(slot, &device.stream, sizeof(void*));
  if (address) std::memcpy(slot, &address, sizeof address);
  if (!argument.map.shape.empty()) static_cast<Gpu&>(device).encode_tensor_map(slot, argument.map, address);
  for (const Argument& field : argument.fields) {
    void* packed_field = pack_argument(device, field, region_addresses);
    std::memcpy(static_cast<char*>(slot) + field.place, packed_field, field.packed.size());
    std::free(packed_field);
  }
  return slot;
}

// Says whether the call returned the recorded result, and prints the difference if not.
bool check_result(const char* result, const Options& options) {
  const kilnjit::Decoder decoder(kResultDtype);
  const kilnjit::Mismatch mismatch =
      kilnjit::compare(kResult.data(), result, kResult.size(), decoder, options.rtol, options.atol);
  if (mismatch.count == 0) return true;
  std::printf("the result is %.17g, not %.17g\n", mismatch.actual, mismatch.expected);
  return false;
}

// Says whether an output matches its file, and prints the first difference if not.
bool check_output(Device& device, const Output& output, char* address, const Options& options) {
  const kilnjit::Decoder decoder(output.dtype);
  std::vector<char> actual(std::min(output.size, kChunkBytes));
  kilnjit::Mismatch total;
  for_each_chunk(output.file, output.size, [&](size_t start, const char* expected, size_t size) {
    device.copy(kRegions[output.region], Direction::to_host, actual.data(), address + start, size);
    const kilnjit::Mismatch in_chunk =
        kilnjit::compare(expected, actual.data(), size, decoder, options.rtol, options.atol);
    if (total.count == 0) {
      total.first = start + in_chunk.first;
      total.expected = in_chunk.expected;
      total.actual = in_chunk.actual;
    }
    total.count += in_chunk.count;
  });
  if (total.count == 0) return true;
  std::printf("%s: %llu elements differ; at byte %llu it is %.17g, not %.17g\n", output.name,
              static_cast<unsigned long long>(total.count), static_cast<unsigned long long>(total.first), total.actual,
              total.expected);
  return false;
}

const char* verdict(bool all_match) {
  if (!all_match) return "MISMATCH";
  return kHasOutputs ? "OK: all outputs match" : "OK: it ran, but no outputs were recorded";
}

}  // namespace

int main(int argc, char** argv) {
  Options options;
  if (!parse_options(argc, argv, options)) {
    std::fprintf(stderr, "usage: %s [--device N] [--rtol X] [--atol X]\n", argv[0]);
    return 2;
  }
  if (!enter_own_folder()) fail("this program cannot find the folder that contains it");

  const std::unique_ptr<Device> device = open_device(static_cast<int>(options.device_index));
  device->load();
  const std::vector<char*> region_addresses = load_regions(*device);
  std::vector<void*> arguments;
  for (const Argument& argument : kArguments) arguments.push_back(pack_argument(*device, argument, region_addresses));

  std::vector<char> result(kResultSize + kResultSlackBytes);
  device->synchronize();
  try {
    device->call(arguments.data(), result.data());
  } catch (const std::exception& error) {
    fail(std::string("the call threw: ") + error.what());
  }
  device->synchronize();

  bool all_match = check_result(result.data(), options);
  for (const Output& output : kOutputs) {
    char* address = region_addresses[output.region] + output.start;
    if (!check_output(*device, output, address, options)) all_match = false;
  }
  std::puts(verdict(all_match));
  for (void* slot : arguments) std::free(slot);
  return all_match ? 0 : 1;
}
