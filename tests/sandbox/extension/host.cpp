// Right and wrong functions for the tests of checks and captures.
#include <pybind11/functional.h>
#include <torch/extension.h>
#include <unistd.h>

#include <cassert>
#include <cstdio>
#include <thread>

using torch::Tensor;

static float* floats(const Tensor& tensor) { return tensor.data_ptr<float>(); }

Tensor twice(Tensor x, int64_t extra) {
  auto y = torch::empty_like(x);
  for (int64_t i = 0; i < x.numel() + extra; ++i) floats(y)[i] = 2 * floats(x)[std::min(i, x.numel() - 1)];
  return y;
}

void twice_into(Tensor x, Tensor out, int64_t count) {
  for (int64_t i = 0; i < count; ++i) floats(out)[i] = 2 * floats(x)[i];
}

void resized(Tensor x, Tensor out, int64_t extra) {
  out.resize_(x.sizes());
  for (int64_t i = 0; i < x.numel() + extra; ++i) floats(out)[i] = 1;
}

void fill_each(std::vector<Tensor> tensors, std::optional<Tensor> last, int64_t count) {
  if (last) tensors.push_back(*last);
  for (const auto& tensor : tensors) std::fill_n(floats(tensor), count, 1.0f);
}

std::tuple<Tensor, Tensor, double> with_scratch(Tensor x, int64_t written, int64_t read) {
  auto scratch = torch::empty({8});
  std::fill_n(floats(scratch), written, 1.0f);
  double sum = 0;
  for (int64_t i = 0; i < read; ++i) sum += floats(scratch)[i];
  return {x + 1, x * sum, sum};
}

Tensor twice_in_place(Tensor x) { return x.mul_(2); }

Tensor many_temporaries(Tensor x, int64_t count) {
  for (int64_t i = 0; i < count; ++i) x = x + 1;
  return x;
}

Tensor on_a_thread(Tensor x) {
  Tensor y;
  std::thread([&] { y = x + 1; }).join();
  return y;
}

// Adds 1 to groups of four, as a vectorised kernel does, or copies them.
Tensor in_fours(Tensor x, bool is_in_place) {
  TORCH_CHECK(reinterpret_cast<uintptr_t>(x.data_ptr()) % 16 == 0, "x is not aligned");
  auto y = is_in_place ? x : torch::empty_like(x);
  for (int64_t i = 0; i < (x.numel() + 3) / 4 * 4; ++i) floats(y)[i] = is_in_place ? floats(x)[i] + 1 : floats(x)[i];
  return y;
}

void misbehave(std::string way, int64_t rows) {
  std::printf("rows is %ld\n", rows);
  if (way == "assert") assert(rows % 4 == 0);
  TORCH_CHECK(way != "throw", "no thanks");
  if (way == "hang") pause();
}

Tensor noisy(Tensor x) { return torch::dropout(x, 0.5, true); }

Tensor dangling(Tensor x, bool returns_it) {
  float* gone = floats(x + 1);
  if (returns_it) return torch::from_blob(gone, x.sizes());
  return torch::full_like(x, gone[0]);
}

Tensor foreign_memory() { return torch::from_blob(new float[2](), {2}); }

void step(Tensor parameter, int64_t extra) {
  if (!parameter.grad().defined()) return;
  for (int64_t i = 0; i < parameter.numel() + extra; ++i) floats(parameter)[0] -= floats(parameter.grad())[i];
}

void into_the_wrong_one(Tensor x, Tensor out) { x.mul_(2); }

std::vector<int64_t> surroundings(Tensor x) {
  return {at::get_num_threads(), c10::InferenceMode::is_enabled(), x.is_inference(), x.storage_offset()};
}

Tensor with_halo(Tensor x) { return x.as_strided({x.numel() + 2}, {1}, x.storage_offset() - 1).clone(); }

Tensor drawn(at::Generator generator) { return at::rand({3}, generator); }

struct Table {
  std::vector<float> values;
  double total(Tensor x) const { return x.numel() * torch::tensor(values).sum().item<double>(); }
};

int64_t echo(int64_t timeout) { return timeout; }

enum class Sign { kPlus, kMinus };
Tensor with_sign(Tensor x, Sign sign, const std::function<Tensor(Tensor)>& then) {
  x = sign == Sign::kPlus ? x : -x;
  return then ? then(x) : x;
}

struct Counter {
  int64_t count = 0;
  void add(Tensor x) { count += x.numel(); }
};

struct Square : torch::autograd::Function<Square> {
  static Tensor forward(torch::autograd::AutogradContext* context, Tensor x, int64_t extra) {
    context->save_for_backward({x});
    context->saved_data["extra"] = extra;
    return x * x;
  }
  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* context,
                                                 torch::autograd::variable_list gradients) {
    return {twice(context->get_saved_variables()[0] * gradients[0], context->saved_data["extra"].toInt()), Tensor()};
  }
};

TORCH_LIBRARY(checked_host, library) {
  library.def("twice(Tensor x, int extra=0) -> Tensor");
  library.def("twice.out(Tensor x, Tensor(a!) out, int count) -> ()");
  library.impl("twice", torch::dispatch(c10::DispatchKey::CPU, twice));
  library.impl("twice",
               torch::dispatch(c10::DispatchKey::Meta, [](Tensor x, int64_t) { return torch::empty_like(x); }));
  library.impl("twice.out", torch::dispatch(c10::DispatchKey::CPU, twice_into));
}

PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {
  m.def("twice", &twice);
  m.def("twice_into", &twice_into);
  m.def("resized", &resized);
  m.def("fill_each", &fill_each);
  m.def("with_scratch", &with_scratch);
  m.def("twice_in_place", &twice_in_place);
  m.def("many_temporaries", &many_temporaries);
  m.def("on_a_thread", &on_a_thread);
  m.def("in_fours", &in_fours);
  m.def("misbehave", &misbehave);
  m.def("noisy", &noisy);
  m.def("dangling", &dangling);
  m.def("foreign_memory", &foreign_memory);
  m.def("step", &step);
  m.def("into_the_wrong_one", &into_the_wrong_one);
  m.def("surroundings", &surroundings);
  m.def("with_halo", &with_halo);
  m.def("drawn", &drawn);
  py::class_<Table>(m, "Table")
      .def(py::init<std::vector<float>>())
      .def("total", &Table::total)
      .def(py::pickle([](const Table& table) { return py::make_tuple(torch::tensor(table.values)); },
                      [](const py::tuple& state) {
                        const auto values = state[0].cast<Tensor>();
                        return Table{{floats(values), floats(values) + values.numel()}};
                      }));
  m.def("echo", &echo, py::arg("timeout"));
  m.def("square", [](Tensor x, int64_t extra) { return Square::apply(x, extra); }, py::arg("x"), py::arg("extra") = 0);
  m.def_submodule("inner").def("doubled", &twice);
  py::enum_<Sign>(m, "Sign").value("PLUS", Sign::kPlus).value("MINUS", Sign::kMinus);
  m.def("with_sign", &with_sign);
  py::class_<Counter>(m, "Counter").def(py::init<>()).def("add", &Counter::add);
}
