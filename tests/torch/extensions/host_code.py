"""Compares the host code of two builds of an extension, which must both be built without optimisation.

The comparison starts at the user's functions and at the initialisers, and follows calls, vtables and pointers through
both libraries at once. Each pair that it meets must have the same symbols, strings and numbers, in the same order.
"""

import collections
import difflib
import re

from tests.torch.extensions import allowed
from tests.torch.extensions.machine_code import Library

# g++ gathers a unit's initialisers in these functions. The inner one of g++ 12 starts by testing its two arguments.
_UNIT_INITIALISER = re.compile(r"_GLOBAL__sub_[ID]_|__static_initialization_and_destruction_")
_TESTS_ITS_ARGUMENTS = "__static_initialization_and_destruction_0(int, int)"
_REGISTRATIONS = "__nv_cudaEntityRegisterCallback(void**)"
_INITIALISERS = "the initialisers"
_MODULE = "the module"
_SHOWN_LINES = 14
_SHOWN_WIDTH = 300


def differences(theirs, ours, bound_functions=()):
    """Describe each way in which two libraries differ. `bound_functions` are those that load_inline was to bind."""
    comparison = Comparison(Build(theirs), Build(ours))
    comparison.compare_initialisers()
    comparison.compare_exported(bound_functions=bound_functions)
    if not bound_functions:
        comparison.compare_module()
    comparison.compare_shared()
    return comparison.differences


class Build:
    """A library, with names and strings in the form in which they are compared."""

    def __init__(self, path):
        self._library = Library(path)
        named = {name: item for item in self._library.definitions for name in item.names}
        entries = {name.removeprefix("PyInit_"): item for name, item in named.items() if name.startswith("PyInit_")}
        self.module_names = entries.keys() - {allowed.NEUTRAL_MODULE}
        self.module_entry = entries.get(allowed.NEUTRAL_MODULE) or entries.get(min(self.module_names, default=""))
        # Static functions and lambdas can share a name.
        self.by_name = collections.defaultdict(list)
        for definition in self._library.definitions:
            self.by_name[allowed.plain_name(definition.names[0])].append(definition)

    def steps(self, definition):
        steps = [self._plain(item) for item in self._library.references(definition)]
        return allowed.without_line_numbers(allowed.without_template_arguments_in_assertions(steps))

    def initialisers(self):
        """Return what runs when the library is loaded and unloaded, as if one unit held it all."""
        entries = [*self._library.initialisers(), *self._library.finalisers()]
        return allowed.without_stream_set_up(list(self._flattened(map(self._plain, entries))))

    def _flattened(self, steps):
        for step in steps:
            if not (step.definition and _UNIT_INITIALISER.match(step.text)):
                yield step
                continue
            inner = self.steps(step.definition)
            if step.text == _TESTS_ITS_ARGUMENTS:
                inner = inner[2:]
            elif any(item.text == _TESTS_ITS_ARGUMENTS for item in inner):
                inner = inner[-1:]
            yield from self._flattened(inner)

    def _plain(self, reference):
        if reference.kind == "symbol" and reference.text == allowed.MODULE_NAME_VARIABLE and reference.definition:
            (name,) = self._library.references(reference.definition)
            return name._replace(on_exception=reference.on_exception)
        if reference.kind == "symbol":
            return reference._replace(text=allowed.plain_name(reference.text))
        if reference.kind == "string":
            return reference._replace(text=allowed.plain_string(reference.text))
        return reference


class Comparison:
    def __init__(self, theirs, ours):
        self.differences = []
        self._theirs = theirs
        self._ours = ours
        self._seen = set()
        self._pending = collections.deque()

    def compare_initialisers(self):
        self._compare_steps(_INITIALISERS, self._theirs.initialisers(), self._ours.initialisers(), _INITIALISERS)
        self._follow()

    def compare_module(self):
        """Compare the code that PYBIND11_MODULE expands to, with the user's own bindings."""
        if self._theirs.module_entry and self._ours.module_entry:
            self._add(_MODULE, self._theirs.module_entry, self._ours.module_entry, _MODULE)
            self._follow()

    def compare_exported(self, prefix="", bound_functions=()):
        """Compare the exported definitions whose names have this prefix, and the bound functions, exported or not."""
        for name in sorted(self._theirs.module_names - self._ours.module_names):
            self.differences.append(f"only the full build defines PyInit_{name}")
        for name, definitions in self._theirs.by_name.items():
            is_exported = definitions[0].is_strong and definitions[0].size and not name.startswith("PyInit_")
            if (is_exported and name.startswith(prefix)) or re.split(r"[(\[]", name)[0] in bound_functions:
                self._add_required(name, definitions, self._ours.by_name.get(name, []))
        self._follow()

    def compare_shared(self):
        """Compare the other functions that both libraries define, such as a caster that only a binding calls."""
        for name, (expected, *others) in self._theirs.by_name.items():
            if others or not expected.is_function or _UNIT_INITIALISER.match(name) or allowed.is_module_code(name):
                continue
            counterparts = self._ours.by_name.get(name, [])
            if len(counterparts) == 1 and counterparts[0].names == expected.names:
                self._add(name, expected, counterparts[0], name)
        self._follow()

    def _add_required(self, name, definitions, counterparts):
        if len(counterparts) < len(definitions):
            self.differences.append(f"only the full build defines {name}")
            return
        for expected, found in zip(definitions, counterparts, strict=False):
            self._add(name, expected, found, name)

    def _add(self, name, expected, found, root):
        if (expected, found) not in self._seen and not allowed.is_device_code(name):
            self._seen.add((expected, found))
            self._pending.append((name, expected, found, root))

    def _follow(self):
        while self._pending:
            name, expected, found, root = self._pending.popleft()
            theirs, ours = self._theirs.steps(expected), self._ours.steps(found)
            if name == _REGISTRATIONS:
                theirs, ours = _needed_registrations(theirs), _needed_registrations(ours)
            if not expected.is_strong:
                theirs, ours = allowed.without_flags(theirs), allowed.without_flags(ours)
            self._compare_steps(name, theirs, ours, root)

    def _compare_steps(self, name, theirs, ours, root):
        handlers = [[step for step in steps if step.on_exception] for steps in (theirs, ours)]
        if _shown(handlers[0]) != _shown(handlers[1]):
            theirs, ours = allowed.without_flags(theirs), allowed.without_flags(ours)
            theirs, ours = allowed.without_clean_ups(theirs), allowed.without_clean_ups(ours)
        # Where a function's handlers lie among its other instructions does not matter.
        theirs, ours = (sorted(steps, key=lambda step: step.on_exception) for steps in (theirs, ours))
        expected, found = _shown(theirs), _shown(ours)
        pairs = zip(theirs, ours, strict=False)
        if expected != found:
            self._report(name, root, expected, found)
            blocks = difflib.SequenceMatcher(None, expected, found, autojunk=False).get_matching_blocks()
            pairs = [(theirs[a + offset], ours[b + offset]) for a, b, size in blocks for offset in range(size)]
        for their_step, our_step in pairs:
            if their_step.definition:
                self._add(their_step.text, their_step.definition, our_step.definition, root)

    def _report(self, name, root, expected, found):
        lines = list(difflib.unified_diff(expected, found, "full build", "short route", lineterm="", n=1))
        title = f"the steps of {name[:_SHOWN_WIDTH]} differ"
        if root != name:
            title += f" (reached from {root[:_SHOWN_WIDTH]})"
        self.differences.append("\n".join([f"{title}:", *(line[:_SHOWN_WIDTH] for line in lines[:_SHOWN_LINES])]))


def _shown(steps):
    return [_show(step) for step in steps]


def _show(step):
    text = repr(step.text) if step.kind == "string" else step.text
    if step.kind == "symbol" and not step.definition:
        text += " [imported]"
    return f"on an exception: {text}" if step.on_exception else text


def _needed_registrations(steps):
    """Return the steps that register kernels and device variables, by name, without those that may be lacking."""
    calls = [[]]
    for step in steps:
        calls[-1].append(step)
        if step.text.startswith(("__cudaRegister", "__nv_save_fatbinhandle")):
            calls.append([])
    needed = [call for call in calls if call and not allowed.may_lack_registration(call)]
    return [step for call in sorted(needed, key=_shown) for step in call]
