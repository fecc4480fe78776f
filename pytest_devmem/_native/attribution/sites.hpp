// From the Python stack to the user's line. Everything here needs the GIL.
#pragma once

#include <string>
#include <string_view>

#include "compat.hpp"
#include "ledger/records.hpp"

namespace devmem {

struct Site {
  std::string file, function;
  int line = 0, end_line = 0, column = -1, end_column = -1;
};

enum class Role : uint8_t {
  user,
  library,  // skipped, and its outermost function names the op
  skipped,
  runner,  // the test runner: it can be a site, but is in no stack
};

struct Caller {
  SiteId site = 0;
  uint32_t instruction = 0;        // finer than the site: dropping a result has its call's position
  PyFrameObject* entry = nullptr;  // the library function that the user's line called; borrowed
  NameId entry_name = 0;
  Category entry_category = Category::none;
};

// What a running frame is to a chain of callers.
struct FrameFacts {
  SiteId site;  // only for the user's code
  Role role;
  bool resumable, ends_stacks;
};

void init_sites();

// Files whose name starts with `prefix` get this role. The longest prefix wins.
void add_path_rule(std::string prefix, Role role, Category category);
Role role_of_file(const std::string& file);

// Sets the prefixes of the files whose callers the user wants blamed, and returns the old ones.
// That changes sites alone: role_of_file() also decides what is counted, so it ignores them.
std::vector<std::string> exchange_skipped_paths(std::vector<std::string> prefixes);

// Gives one function the role `skipped`, whatever file it is in.
void skip_code(PyCodeObject* code);

// Files whose name starts with `prefix` have this author. The longest prefix wins.
enum class Author : uint8_t { anyone, python, tooling };
void add_author_rule(std::string prefix, Author author);
// True if the innermost code outside Python's own library is ours, or a tool's that runs the tests.
bool is_tooling_at_work();

Caller find_caller(const PyThreadState* state = PyThreadState_Get());
bool first_visit(PyFrameObject* frame);  // true once per call of a function
FrameFacts facts_of(PyFrameObject* frame, bool with_site);
const Site& site(SiteId id);

// For recorders, which need every frame: the user's frames up to the test runner's, innermost
// first, interned. Stack 0 is too deep to keep. Windows use the folded chains of stacks.hpp.
uint32_t current_stack();
const std::vector<SiteId>& stack(uint32_t id);

// Op names. Name 0 is "".
NameId intern_name(std::string_view text);
NameId intern_name(PyObject* text, std::string_view suffix);
NameId name_for_site(SiteId id);  // "@<id>": left for Python to read from the source
const std::string& name_text(NameId id);
void alias_name(const std::string& text, const std::string& to, Category category);

}  // namespace devmem
