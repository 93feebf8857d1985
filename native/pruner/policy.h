// Decides which declarations are *roots*, where the search for needed code starts, and which functions keep a body.
#pragma once

#include "pruner/selection.h"

namespace kilnjit::pruner {

enum class BodyAction {
  kKeep,
  kEmit,               // Keep the body, and put it in the object file even if nothing calls it.
  kRemove,             // Leave only a declaration.
  kEmpty,              // Replace the body with a dummy.
  kSkipInstantiation,  // Turn an explicit instantiation into a declaration.
};

// A Pass is one search through the translation unit. See selection.h.
enum class Pass {
  kSupported,  // Only for a support unit (support.h): find the functions to define, without scanning their bodies.
  kGuess,      // Find the functions that are probably called. They keep their bodies.
  kFinal,      // Find every declaration to keep. A function that kGuess did not find is assumed to be uncalled.
};

struct Found {
  const Declaration& declaration;
  const Entry& entry;  // The declaration itself, or the outermost class around it.
  const EnclosingClass* enclosing;
  bool is_in_class;
  bool is_in_template;
};

// The code that can be left out when compiling for the device.
struct HostOnly {
  std::unordered_set<const Entry*> entries;  // These declarations are needed only if other code names them.
  bool has_library_functions = false;        // True if the libraries' host functions can be left out too.
  bool has_library_templates = false;        // The same, for the libraries' host templates.
};

class Policy {
 public:
  Policy(Unit& unit, SymbolTable& table, const Options& options);

  void start(Pass pass) { pass_ = pass; }
  bool is_guessing() const { return pass_ != Pass::kFinal; }

  bool is_root(const Entry& entry) const;
  // Say whether a support unit must define this member of a non-template class, even if the member is unused.
  bool is_wholly_supported(const Entry& entry, const Declaration& member) const;
  BodyAction action_for(const Found& found);
  // Say whether a function takes part in overload resolution, but is not expected to be chosen.
  bool is_unlikely_overload(const Declaration& function) const;

  std::map<std::string, bool> usable_support;
  std::set<Fingerprint> supported_functions;

 private:
  BodyAction action_if_called(const Found& function);
  bool is_in(const std::set<std::string>& files, const Entry& entry) const;
  bool can_be_supported(const Found& function) const;
  bool is_unneeded_on_device(const Found& function) const;

  const Unit& unit_;
  SymbolTable& table_;
  const Options& options_;
  HostOnly host_only_;
  std::vector<const Support*> supports_;
  std::unordered_set<Word> device_functions_;
  std::unordered_map<Position, BodyAction> guessed_;  // Decisions of the kGuess pass, by declaration start.
  Pass pass_ = Pass::kGuess;
};

}  // namespace kilnjit::pruner
