#include "cache/prefix_tree.h"

#include "base/portable.h"
#include "base/random.h"

namespace tokenmill {
namespace {

template <class Values>
std::uint64_t chain_hash(std::uint64_t hash, const Values& values) {
  for (const auto value : values) hash = mix_bits(hash + 1) ^ static_cast<std::uint32_t>(value);
  return mix_bits(hash);
}

}  // namespace

PrefixTree::PrefixTree(int kinds) : kinds_(kinds), hash_seed_(random_bits()) {}

// Leaves first: a chain is as deep as a sequence is long, too deep to destroy by recursion.
PrefixTree::~PrefixTree() {
  const std::vector<PrefixNode*> nodes = list();
  std::for_each(nodes.rbegin(), nodes.rend(), [](PrefixNode* node) { node->children.clear(); });
}

PrefixNode* PrefixTree::find_root(const std::string& scope) const {
  const auto root = roots_.find(scope);
  return root == roots_.end() ? nullptr : root->second.get();
}

PrefixNode& PrefixTree::make_root(const std::string& scope) {
  const auto [root, is_new] = roots_.try_emplace(scope);
  if (is_new) {
    root->second = std::make_unique<PrefixNode>();
    root->second->scope = &root->first;
    root->second->hash = chain_hash(hash_seed_, scope);
  }
  return *root->second;
}

PrefixNode* PrefixTree::find_child(const PrefixNode& parent, const BlockKey& key) {
  const auto child = parent.children.find(key);
  return child == parent.children.end() ? nullptr : child->get();
}

PrefixNode& PrefixTree::make_child(PrefixNode& parent, const BlockKey& key) {
  const auto next = parent.children.lower_bound(key);
  if (next != parent.children.end() && std::is_eq((*next)->key().compare(key).order)) {
    return **next;
  }
  auto node = std::make_unique<PrefixNode>();
  node->parent = &parent;
  node->tokens.assign(key.tokens().begin(), key.tokens().end());
  node->segments = key.segments();
  node->hash = chain_hash(parent.hash, node->tokens);
  for (const auto& [position, digest] : node->segments) {
    node->hash = chain_hash(node->hash + position, digest);
  }
  for (int kind = 0; kind < kinds_; ++kind)
    node->pages.push_back({.node = node.get(), .kind = kind});
  return **parent.children.insert(next, std::move(node));
}

PrefixTree::Overlap PrefixTree::closest_child(const PrefixNode& parent, const BlockKey& tokens) {
  // In key order the overlap only shrinks away from where `tokens` would stand.
  constexpr int kMostSkipped = 8;
  Overlap best;
  const auto scan = [&](auto child, auto end) {
    for (int skipped = 0; child != end && skipped < kMostSkipped; ++child, ++skipped) {
      if (!(*child)->has_pages()) continue;
      const int shared = (*child)->key().compare(tokens).shared;
      if (shared > best.tokens) best = {child->get(), shared};
      return;
    }
  };
  const auto next = parent.children.lower_bound(tokens);
  scan(next, parent.children.end());
  scan(std::make_reverse_iterator(next), parent.children.rend());
  return best;
}

void PrefixTree::prune(PrefixNode* node) {
  while (node != nullptr && node->pins == 0 && node->children.empty() && !node->has_pages()) {
    PrefixNode* parent = node->parent;
    if (parent == nullptr) {
      roots_.erase(roots_.find(*node->scope));
    } else {
      parent->children.erase(parent->children.find(node->key()));
    }
    node = parent;
  }
}

std::vector<PrefixNode*> PrefixTree::list(PrefixNode* root) const {
  std::vector<PrefixNode*> nodes;
  if (root != nullptr) {
    nodes.push_back(root);
  } else {
    for (const auto& [scope, node] : roots_) nodes.push_back(node.get());
  }
  for (std::size_t next = 0; next < nodes.size(); ++next) {
    for (const auto& child : nodes[next]->children) nodes.push_back(child.get());
  }
  return nodes;
}

}  // namespace tokenmill
