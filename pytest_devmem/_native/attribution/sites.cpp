#include "attribution/sites.hpp"

#include <structmember.h>

#include <array>
#include <cstring>
#include <deque>
#include <map>
#include <stdexcept>
#include <tuple>
#include <unordered_map>
#include <utility>

#include "attribution/frames.hpp"
#include "attribution/stacks.hpp"

namespace devmem {
namespace {

constexpr size_t kMaxStack = 48;

struct PathRule {
  std::string prefix;
  Role role;
  Category category;
};

struct Alias {
  std::string to;
  Category category;
};

// What we know of a code object. It is stored in that object, so that it keeps no code alive.
struct CodeInfo {
  size_t edition = SIZE_MAX;  // of the rules that it was classified by
  std::string file, function;
  Role role = Role::user;
  Author author = Author::anyone;
  Category category = Category::none;
  NameId name = 0;
  bool always_skipped = false, ends_stacks = false;
  const char* instructions = nullptr;  // where they begin, once one of them is in `recent`
  std::vector<SiteId> sites;           // by instruction
};

struct Tables {
  std::vector<PathRule> rules;
  std::map<std::string, Author> authors;  // A prefix comes before those that extend it.
  std::vector<std::string> skipped;       // the paths that the user asked to skip
  size_t edition = 0;                     // goes up when either changes
  std::deque<Site> sites{Site{"<unknown>", "", 0, 0, -1, -1}};
  std::map<std::tuple<std::string, int, int, int, int>, SiteId> site_ids;
  std::deque<std::string> names{""};
  std::unordered_map<std::string, NameId> name_ids{{"", 0}};
  std::vector<NameId> names_of_sites;  // by site; 0 until it is asked for
  std::unordered_map<std::string, Alias> aliases;
  std::deque<std::vector<SiteId>> stacks{{}};
  std::unordered_multimap<uint64_t, uint32_t> stack_ids;  // by hash
};

// A cache from an instruction's address to its site, for instructions in the user's code. When
// the user's line calls a native function directly, a hit saves the walk up the stack.
class RecentCallers {
 public:
  struct Entry {
    const void* address;
    SiteId site;
    uint32_t instruction;
  };
  Entry& operator[](const void* address) {
    return entries_[reinterpret_cast<uintptr_t>(address) / 2 % entries_.size()];
  }
  void clear() { entries_.fill({}); }

 private:
  std::array<Entry, 4096> entries_{};
};

RecentCallers recent;

// What earlier walks up the stack found above a library's frames. Until a function returns, the
// frames that called it stay at the same instructions, so a later walk can end at its frame.
// That does not hold for a generator or coroutine, which another line may resume.
struct Walked {
  PyFrameObject* frame;  // only compared, and only if that frame has the mark kWalked
  Caller caller;
};

std::array<Walked, 64> walked;

Walked& walked_from(PyFrameObject* frame) {
  return walked[mix(0, reinterpret_cast<uintptr_t>(frame)) % walked.size()];
}

Tables& tables = *new Tables;
Py_ssize_t extra_index = -1;

// Allocators also run while an exception is on its way up.
struct KeepError {
  PyObject *type, *value, *traceback;
  KeepError() { PyErr_Fetch(&type, &value, &traceback); }
  ~KeepError() { PyErr_Restore(type, value, traceback); }
};

std::string utf8(PyObject* text) {
  const KeepError keep;
  PyObject* bytes = PyUnicode_AsEncodedString(text, "utf-8", "surrogatepass");
  if (!bytes) return "?";
  std::string result(PyBytes_AS_STRING(bytes), PyBytes_GET_SIZE(bytes));
  Py_DECREF(bytes);
  return result;
}

bool starts_with(const std::string& file, const std::string& prefix) {
  return file.compare(0, prefix.size(), prefix) == 0;
}

// A package's own test suite is a user of that package.
bool in_tests_of(const std::string& file, const std::string& prefix) {
  return file.find("/tests/", prefix.size() - 1) != file.npos;
}

// The rule for a file, or null if the file is the user's.
const PathRule* rule_for(const std::string& file) {
  const PathRule* best = nullptr;
  for (const PathRule& rule : tables.rules)
    if (starts_with(file, rule.prefix) && (!best || rule.prefix.size() >= best->prefix.size()))
      best = &rule;
  return best && !in_tests_of(file, best->prefix) ? best : nullptr;
}

bool skipped_by_user(const std::string& file) {
  return std::any_of(tables.skipped.begin(), tables.skipped.end(), [&](const std::string& prefix) {
    return starts_with(file, prefix) && !in_tests_of(file, prefix);
  });
}

[[gnu::noinline]] void classify(CodeInfo& info) {
  const PathRule* best = rule_for(info.file);
  info.edition = tables.edition;
  info.role = info.always_skipped ? Role::skipped : best ? best->role : Role::user;
  if (info.role == Role::user && skipped_by_user(info.file)) info.role = Role::skipped;
  info.author = info.role == Role::runner ? Author::tooling : Author::anyone;
  for (const auto& [prefix, author] : tables.authors)
    if (info.role != Role::runner && starts_with(info.file, prefix)) info.author = author;
  if (info.author == Author::python && info.file.find("-packages/") != info.file.npos)
    info.author = Author::anyone;
  // pytest reaches every test and fixture through this function of pluggy.
  info.ends_stacks = info.role == Role::runner && info.function == "_multicall";
  if (info.role != Role::library) return;
  const auto alias = tables.aliases.find(info.function);
  info.category = alias == tables.aliases.end() ? Category::none : alias->second.category;
  if (info.category == Category::none) info.category = best->category;
  // Decorators and dunder methods say nothing: the function inside them names the op.
  const bool named = alias == tables.aliases.end() ? info.function.compare(0, 2, "__") != 0
                                                   : !alias->second.to.empty();
  if (!named) info.role = Role::skipped;
}

[[gnu::noinline]] CodeInfo& make_info(PyCodeObject* code) {
  const KeepError keep;
  auto* info = new CodeInfo;
  info->file = utf8(code->co_filename);
  info->function = utf8(code->co_name);
  PyUnstable_Code_SetExtra(reinterpret_cast<PyObject*>(code), extra_index, info);
  return *info;
}

inline CodeInfo& info_of(PyCodeObject* code) {
  void* extra = nullptr;
  PyUnstable_Code_GetExtra(reinterpret_cast<PyObject*>(code), extra_index, &extra);
  CodeInfo& info = extra ? *static_cast<CodeInfo*>(extra) : make_info(code);
  if (info.edition != tables.edition) classify(info);
  return info;
}

[[gnu::noinline]] SiteId make_site(PyCodeObject* code, const CodeInfo& info, int offset) {
  Site site{info.file, info.function};
  locate(code, offset, site.line, site.column, site.end_line, site.end_column);
  const auto [at, fresh] = tables.site_ids.try_emplace(
      {site.file, site.line, site.end_line, site.column, site.end_column}, tables.sites.size());
  if (fresh) tables.sites.push_back(std::move(site));
  return at->second;
}

inline SiteId site_of(uint32_t instruction, PyCodeObject* code, CodeInfo& info) {
  if (instruction >= info.sites.size()) info.sites.resize(instruction + 1);
  SiteId& id = info.sites[instruction];
  if (!id) id = make_site(code, info, static_cast<int>(2 * instruction));
  return id;
}

void remember(const void* address, PyCodeObject* code, CodeInfo& info, const Caller& caller) {
  if (!is_address_of(address, code, caller.instruction)) return;
  recent[address] = {address, caller.site, caller.instruction};
  info.instructions = static_cast<const char*>(address) - 2 * caller.instruction;
}

[[gnu::noinline]] Caller walk_to_caller(const void* address) {
  struct Passed {
    PyFrameObject* frame;
    CodeInfo* info;
    bool resumable;
  };
  static auto& passed = *new std::vector<Passed>;
  passed.clear();
  const NoCollection pause;
  Caller caller;
  for (PyFrameObject* frame = PyEval_GetFrame(); frame; frame = back_of(frame, pause)) {
    if (marks_of(frame) & kWalked && walked_from(frame).frame == frame) {
      caller = walked_from(frame).caller;
      break;
    }
    PyCodeObject* code = code_of(frame);
    CodeInfo& info = info_of(code);
    if (info.role == Role::user || info.role == Role::runner) {
      caller.instruction = instruction_of(frame);
      caller.site = site_of(caller.instruction, code, info);
      if (passed.empty()) remember(address, code, info, caller);
      break;
    }
    passed.push_back({frame, &info, (code->co_flags & kResumable) != 0});
  }
  for (; !passed.empty(); passed.pop_back()) {
    const auto [frame, info, resumable] = passed.back();
    if (!caller.entry && info->role == Role::library) {
      if (!info->name) info->name = intern_name(info->function);
      caller.entry = frame;
      caller.entry_name = info->name;
      caller.entry_category = info->category;
    }
    if (resumable) continue;
    mark(frame, kWalked);
    walked_from(frame) = {frame, caller};
  }
  return caller;
}

[[gnu::noinline]] NameId make_name_for(SiteId id) {
  if (id >= tables.names_of_sites.size()) tables.names_of_sites.resize(id + 1);
  return tables.names_of_sites[id] = intern_name("@" + std::to_string(id));
}

void forget_walks() {
  recent.clear();
  walked.fill({});
  forget_callers();
}

void forget_code(void* extra) {
  auto* info = static_cast<CodeInfo*>(extra);
  // Other code may get its addresses.
  for (size_t i = 0; info && info->instructions && i < info->sites.size(); i++)
    if (info->sites[i]) recent[info->instructions + 2 * i] = {};
  delete info;
}

}  // namespace

void init_sites() {
  if (extra_index >= 0) return;
  extra_index = PyUnstable_Eval_RequestCodeExtraIndex(forget_code);
  for (PyMemberDef* member = PyFrame_Type.tp_members; member && member->name; member++)
    if (!std::strcmp(member->name, "f_trace_lines") && member->type == T_BOOL)
      trace_lines_offset = member->offset;
  if (extra_index < 0 || trace_lines_offset < 0)
    throw std::runtime_error("pytest-devmem does not know the frames of this Python version");
}

void add_path_rule(std::string prefix, Role role, Category category) {
  if (!prefix.empty()) tables.rules.push_back({std::move(prefix), role, category});
  tables.edition++;
  forget_walks();
}

void add_author_rule(std::string prefix, Author author) {
  tables.authors[std::move(prefix)] = author;
  tables.edition++;
}

bool is_tooling_at_work() {
  if (PyThreadState_Get()->tracing) return true;  // a debugger, or a tool for coverage
  const NoCollection pause;
  for (PyFrameObject* frame = PyEval_GetFrame(); frame; frame = back_of(frame, pause))
    if (const Author author = info_of(code_of(frame)).author; author != Author::python)
      return author == Author::tooling;
  return false;
}

std::vector<std::string> exchange_skipped_paths(std::vector<std::string> prefixes) {
  tables.edition++;
  forget_walks();
  return std::exchange(tables.skipped, std::move(prefixes));
}

Role role_of_file(const std::string& file) {
  const PathRule* rule = rule_for(file);
  return rule ? rule->role : Role::user;
}

void skip_code(PyCodeObject* code) {
  CodeInfo& info = info_of(code);
  info.always_skipped = true;
  classify(info);
  forget_walks();
}

Caller find_caller(const PyThreadState* state) {
  const void* address = instruction_address(state);
  const auto& known = recent[address];
  if (address && known.address == address) return {known.site, known.instruction};
  return walk_to_caller(address);
}

bool first_visit(PyFrameObject* frame) { return mark(frame, kVisited); }

FrameFacts facts_of(PyFrameObject* frame, bool with_site) {
  PyCodeObject* code = code_of(frame);
  CodeInfo& info = info_of(code);
  with_site = with_site && info.role == Role::user;
  return {with_site ? site_of(instruction_of(frame), code, info) : 0, info.role,
          (code->co_flags & kResumable) != 0, info.ends_stacks};
}

const Site& site(SiteId id) { return tables.sites.at(id); }

uint32_t current_stack() {
  SiteId sites[kMaxStack];
  size_t depth = 0;
  uint64_t hash = 0;
  const NoCollection pause;
  for (PyFrameObject* frame = PyEval_GetFrame(); frame; frame = back_of(frame, pause)) {
    PyCodeObject* code = code_of(frame);
    CodeInfo& info = info_of(code);
    if (info.role == Role::runner) break;
    if (info.role != Role::user) continue;
    if (depth == kMaxStack) return 0;
    hash = mix(hash, sites[depth++] = site_of(instruction_of(frame), code, info));
  }
  for (auto [at, end] = tables.stack_ids.equal_range(hash); at != end; ++at) {
    const std::vector<SiteId>& known = tables.stacks[at->second];
    if (std::equal(known.begin(), known.end(), sites, sites + depth)) return at->second;
  }
  tables.stacks.emplace_back(sites, sites + depth);
  return tables.stack_ids.emplace(hash, tables.stacks.size() - 1)->second;
}

const std::vector<SiteId>& stack(uint32_t id) { return tables.stacks.at(id); }

[[gnu::noinline]] NameId intern_name(std::string_view raw) {
  std::string spelling(raw);
  if (const auto at = tables.name_ids.find(spelling); at != tables.name_ids.end())
    return at->second;
  std::string text = spelling.compare(0, 5, "cupy_") ? spelling : spelling.substr(5);
  if (const auto at = tables.aliases.find(text); at != tables.aliases.end() && at->second.to.size())
    text = at->second.to;
  const auto [at, fresh] = tables.name_ids.try_emplace(text, tables.names.size());
  if (fresh) tables.names.push_back(text);
  const NameId id = at->second;
  return tables.name_ids[spelling] = id;
}

NameId intern_name(PyObject* text, std::string_view suffix) {
  Py_ssize_t size = 0;
  const char* data = PyUnicode_Check(text) ? PyUnicode_AsUTF8AndSize(text, &size) : nullptr;
  if (!data) PyErr_Clear();
  return intern_name((data ? std::string(data, size) : "kernel").append(suffix));
}

NameId name_for_site(SiteId id) {
  const std::vector<NameId>& names = tables.names_of_sites;
  return id < names.size() && names[id] ? names[id] : make_name_for(id);
}

const std::string& name_text(NameId id) { return tables.names.at(id); }

void alias_name(const std::string& text, const std::string& to, Category category) {
  tables.aliases[text] = {to, category};
}

}  // namespace devmem
