"""The extensions that the tests share. A test's own process can load them too."""

from pathlib import Path

from kilnjit.torch import load, load_inline

FOLDER = Path(__file__).parent
LOAD_HOST = "import torch\nfrom tests.sandbox.extension import sources\next = sources.host()\n"

_WITH_STATE = """
static int width = 99;
static std::vector<int> widths;
static const std::vector<int> kExtras = {0, 1};
static std::string label = "unrelated";
namespace at::native { int depth = 99; }
float& gain() { static float value = 1; return value; }
void set_gain(float value) { gain() = value; }
torch::Tensor amplified(torch::Tensor x) { return x * gain(); }
torch::Tensor remembered(torch::Tensor x) { static torch::Tensor first = 2 * x; return first.clone(); }
void set_depth(int value) { at::native::depth = value; }
void fill_depth(torch::Tensor y) { std::fill_n(y.data_ptr<float>(), at::native::depth, 1.0f); }
int height = 99;
int twice_three() { const int height = 3; return 2 * height; }
void set_height(int value) { height = value; }
void fill_height(torch::Tensor y) { std::fill_n(y.data_ptr<float>(), height, 1.0f); }
int next_id() { static int last; return ++last; }
void set_width(int value) { width = value; }
void add_width(int value) { widths.push_back(value); }
void fill_width(torch::Tensor y) { std::fill_n(y.data_ptr<float>(), width, 1.0f); }
void fill_first(torch::Tensor y) { std::fill_n(y.data_ptr<float>(), widths[0], 1.0f); }
void fill_extra(torch::Tensor y, int which) { std::fill_n(y.data_ptr<float>(), y.numel() + kExtras[which], 1.0f); }
"""


def host():
    return load("checked_host", [FOLDER / "host.cpp"])


def device():
    return load("checked_device", [FOLDER / "device.cu"])


def with_state(name):
    functions = ["next_id", "set_width", "add_width", "fill_width", "fill_first", "fill_extra"]
    functions += ["set_gain", "amplified", "remembered", "set_depth", "fill_depth", "set_height", "fill_height"]
    return load_inline(name, _WITH_STATE, functions=functions, with_pytorch_error_handling=False)


def named(checked):
    return [(finding.kind, finding.parameter) for finding in checked.findings]
