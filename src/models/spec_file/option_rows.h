#pragma once

#include <string>
#include <vector>

namespace tokenmill {

// An option of spec files, for the reference and for checking a file's names.
struct OptionRow {
  std::string table{};
  std::string name{};
  std::string type{};
  std::string meaning{};
  std::vector<std::string> tables{};  // for a section, those that hold its options
};

// All of them. The first row's table is that of the file itself.
std::vector<OptionRow> spec_file_options();

// Throws unless each member of each struct in a `ModelSpec` has an option.
void require_complete_spec_file_options();

}  // namespace tokenmill
