"""The planted faults of ../check/planted.py, each wrapped in a function of one torch extension."""

import kilnjit as kj
from kilnjit.torch import load_inline
from tests.sandbox.check import planted

# For each kind of inputs: the function's tensors, and the kernel's arguments.
_WRAPPERS = {
    "vectors": ("torch::Tensor x, torch::Tensor y", "F(x), F(y), F(out), x.numel()"),
    "matrix": ("torch::Tensor x", "F(x), F(out), x.size(0), x.size(1)"),
    "indices": ("torch::Tensor x, torch::Tensor at", "F(x), at.data_ptr<int>(), F(out), at.numel(), x.numel()"),
}
_SIZES = {"n": planted.N, "m": 50, "rows": planted.ROWS, "cols": planted.COLS}


def _declaration(case):
    return f"torch::Tensor {case.name}({_WRAPPERS[case.inputs][0]}, bool bug)"


def _function(case, device):
    shape = ", ".join(str(_SIZES[size]) for size in case.shapes.partition("out[")[2].rstrip("]").split(", "))
    launch = f"<<<{case.grid}, {planted.BLOCK}>>>" if device == "cuda" else ""
    return f"""
    {planted.source(case, device, f"{case.name}_kernel")}
    {_declaration(case)} {{
      auto out = torch::{"zeros" if case.zeroed else "empty"}({{{shape}}}, x.options());
      auto kernel = bug ? {case.name}_kernel<true> : {case.name}_kernel<false>;
      kernel{launch}({_WRAPPERS[case.inputs][1]});
      return out;
    }}"""


def extension(device):
    text = "#define F(tensor) tensor.data_ptr<float>()\n" + "\n".join(_function(case, device) for case in planted.CASES)
    names = [case.name for case in planted.CASES]
    if device == "cuda":
        declarations = "".join(f"{_declaration(case)};\n" for case in planted.CASES)
        return load_inline("planted", declarations, text, functions=names, with_pytorch_error_handling=False)
    return load_inline("planted", planted.HOST_PRELUDE + text, functions=names, with_pytorch_error_handling=False)


def check(module, case, device, is_faulty):
    """Only a reference can say that an extension must not write to a tensor. The right twin serves as that."""
    function = getattr(module, case.name)
    options = {"timeout": 2} if case.name == "spins_for_ever" else {}
    if case.kind == "const_written":
        options["reference"] = lambda x, y, bug: function(x, y, False)
    return kj.check(function, *planted.inputs(case, device), is_faulty, **options)


def assert_named(module, case, device):
    checked = check(module, case, device, True)
    parameter = "the result" if case.parameter == "out" else case.parameter
    findings = [finding for finding in checked.findings if finding.kind != "mismatch"]
    assert [(finding.kind, finding.parameter) for finding in findings] == [(case.kind, parameter)], checked
    twin = check(module, case, device, False)
    assert twin, twin
    return checked
