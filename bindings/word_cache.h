#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

namespace tokenmill::bindings {

// The token ids of words, for tokenizers that split at spaces. A text's first word has a space
// before it in its key, and no other word has. The GIL guards it.
class WordCache {
 public:
  void add(const std::vector<std::string>& words, const std::vector<std::vector<unsigned>>& ids) {
    for (std::size_t i = 0; i < words.size(); ++i) {
      for (const unsigned id : ids.at(i)) {
        if (id >= numbers_.size()) numbers_.resize(std::size_t{id} + 1);
        if (!numbers_[id]) numbers_[id] = pybind11::int_(id);
      }
      ids_.try_emplace(words[i], ids[i]);
    }
  }

  // Each text's ids, or None if it has words that are not known. Those go into `unknown`.
  pybind11::list look_up(const pybind11::list& texts, pybind11::set& unknown) const {
    pybind11::list rows;
    std::string spaced;
    std::vector<unsigned> ids;
    for (const pybind11::handle text : texts) {
      spaced.assign(" ").append(text.cast<std::string_view>());
      ids.clear();
      bool known = true;
      for (std::size_t start = 0, end = 0; end < spaced.size(); start = end + 1) {
        end = std::min(spaced.find(' ', end + 1), spaced.size());
        const std::string_view word(spaced.data() + start, end - start);
        if (const auto found = ids_.find(word); found != ids_.end()) {
          for (const unsigned id : found->second) ids.push_back(id);
        } else {
          known = false;
          unknown.add(pybind11::str(word));
        }
      }
      rows.append(known ? as_list(ids) : pybind11::none());
    }
    return rows;
  }

 private:
  // Python's is keyed, so no choice of words makes them collide.
  struct Hash {
    using is_transparent = void;  // NOLINT(readability-identifier-naming)
    std::size_t operator()(std::string_view word) const {
      return PyHash_GetFuncDef()->hash(word.data(), std::ssize(word));
    }
  };

  pybind11::object as_list(const std::vector<unsigned>& ids) const {
    pybind11::list list(ids.size());
    for (Py_ssize_t i = 0; i < std::ssize(ids); ++i) {
      PyList_SET_ITEM(list.ptr(), i, numbers_[ids[i]].inc_ref().ptr());
    }
    return list;
  }

  std::unordered_map<std::string, std::vector<unsigned>, Hash, std::equal_to<>> ids_;
  std::vector<pybind11::object> numbers_;  // by id, so that lists share them
};

}  // namespace tokenmill::bindings
