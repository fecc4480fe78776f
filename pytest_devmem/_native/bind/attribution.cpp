// Python's view of attribution: sites, op names, and what a thread is doing.
#include "attribution/threads.hpp"
#include "bind/rows.hpp"

namespace devmem {
namespace {

RowType site_row;

nb::str text(const std::string& utf8) {
  return nb::steal<nb::str>(PyUnicode_DecodeUTF8(utf8.data(), utf8.size(), "surrogatepass"));
}

std::string bytes_of(nb::bytes data) { return {data.c_str(), data.size()}; }

// While it is entered, this thread's host arrays and ops are our own scratch work.
class Untracked {
 public:
  void enter() {
    Thread& thread = this_thread();
    was_untracked_ = std::exchange(thread.untracked, true);
    was_describing_ = std::exchange(thread.describing, true);
    untracked_threads++;
  }
  void leave(nb::args) {
    untracked_threads--;
    this_thread().untracked = was_untracked_;
    this_thread().describing = was_describing_;
  }

 private:
  bool was_untracked_ = false, was_describing_ = false;
};

// Wraps a function of one argument in `before(argument)` and `after(what before returned)`.
// A wrapper in Python would add a frame, and so move the warnings that count stack levels.
nb::object bracket(nb::callable function, nb::callable before, nb::callable after) {
  return nb::cpp_function([=](nb::handle argument) {
    const nb::object token = before(argument);
    nb::object result;
    try {
      result = function(argument);
    } catch (const nb::python_error&) {
      after(token);
      throw;
    }
    after(token);
    return result;
  });
}

void bind_enums(nb::module_& m) {
  nb::enum_<Role>(m, "Role")
      .value("user", Role::user)
      .value("library", Role::library)
      .value("skipped", Role::skipped)
      .value("runner", Role::runner);
  nb::enum_<Author>(m, "Author")
      .value("anyone", Author::anyone)
      .value("python", Author::python)
      .value("tooling", Author::tooling);
  nb::enum_<Category>(m, "Category")
      .value("none", Category::none)
      .value("creation", Category::creation)
      .value("copy", Category::copy)
      .value("transfer", Category::transfer)
      .value("elementwise", Category::elementwise)
      .value("reduction", Category::reduction)
      .value("sort", Category::sort)
      .value("fft", Category::fft)
      .value("linalg", Category::linalg)
      .value("kernel", Category::kernel);
  nb::enum_<Importing>(m, "Importing")
      .value("nothing", Importing::nothing)
      .value("project", Importing::project)
      .value("library", Importing::library);
}

PyCodeObject* as_code(nb::handle code) {
  if (!PyCode_Check(code.ptr())) throw nb::type_error("expected a code object");
  return reinterpret_cast<PyCodeObject*>(code.ptr());
}

}  // namespace

void bind_attribution(nb::module_& m) {
  bind_enums(m);
  site_row.define(m, "SiteRow", "file line function end_line column end_column");
  m.def("add_path_rule", [](nb::bytes prefix, Role role, Category category) {
    add_path_rule(bytes_of(prefix), role, category);
  });
  m.def("add_author_rule",
        [](nb::bytes prefix, Author author) { add_author_rule(bytes_of(prefix), author); });
  m.def("role_of_file", [](nb::bytes file) { return role_of_file(bytes_of(file)); });
  m.def("skip_code", [](nb::handle code) { skip_code(as_code(code)); });
  m.def("alias_name", alias_name);
  m.def("name_text", [](NameId id) { return text(name_text(id)); });
  m.def("current_site", [] { return find_caller().site; });
  m.def("current_op", [] {
    const Thread& thread = this_thread();
    return thread.call.depth ? thread.op.name : find_caller().entry_name;
  });
  m.def("site", [](SiteId id) {
    const Site& at = site(id);
    return site_row(text(at.file), at.line, text(at.function), at.end_line, at.column,
                    at.end_column);
  });
  m.def("stack", stack);
  m.def("stop_counting_ops", [] { counts_ops = false; });
  m.def("importing", [] { return this_thread().importing; });
  m.def("set_importing", [](Importing what) { this_thread().importing = what; });
  m.def("bracket", bracket);
  nb::class_<Untracked>(m, "Untracked")
      .def(nb::init<>())
      .def("__enter__", &Untracked::enter)
      .def("__exit__", &Untracked::leave);
}

}  // namespace devmem
