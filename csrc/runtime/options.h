// The provider's options: the one table that defines them, and the reading of what people type.
// Letter case, spaces, hyphens and underscores are ignored in keys and in named values.
#pragma once

#include <map>
#include <string>
#include <vector>

namespace coreml_ep::runtime {

struct OptionSpec {
  enum class Kind : uint8_t { choice, flag, path, bytes, classes };

  std::string_view key;
  Kind kind;
  std::string_view otherwise;  // empty if it depends on the machine
  std::vector<std::string_view> choices;
  bool core_ml_only;
};

const std::vector<OptionSpec>& option_table();

using OptionList = std::vector<std::pair<std::string, std::string>>;

class Options {
 public:
  // Fails for an unknown key or value, naming the valid ones and the nearest. An empty value is the default.
  explicit Options(const OptionList& typed);

  // In canonical spelling, with flags as "0" or "1".
  const std::map<std::string, std::string>& given() const { return given_; }
  std::map<std::string, std::string> all() const;
  std::string_view text(std::string_view key) const;
  bool flag(std::string_view key) const { return text(key) == "1"; }

  // What Backend comes to on this machine. Fails if that, or the precision, is not available.
  std::string_view backend() const;
  // The given options that the CPU back end has no use for, with the reason.
  std::map<std::string, std::string> ignored_on_cpu() const;

 private:
  std::map<std::string, std::string> given_;
};

}  // namespace coreml_ep::runtime
