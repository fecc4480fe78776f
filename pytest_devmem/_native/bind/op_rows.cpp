#include "bind/op_rows.hpp"

#include <array>

#include "attribution/threads.hpp"
#include "bind/rows.hpp"

namespace devmem {
namespace {

constexpr size_t kCategories = static_cast<size_t>(Category::kernel) + 1;

RowType named_op_row;
std::array<nb::handle, kCategories> category_names;

struct Named {
  nb::object name;
  NameId id;
  OpTotals totals;

  nb::handle category() const { return category_names[static_cast<size_t>(totals.category)]; }
};

void add(OpTotals& sum, const OpTotals& more) {
  sum.category = more.category;
  sum.occurrences += more.occurrences;
  sum.flops += more.flops;
  sum.read += more.read;
  sum.written += more.written;
  if (more.peak.bytes > sum.peak.bytes) sum.peak_site = more.peak_site;
  sum.add_usage(more.allocated, more.workspace, more.peak);
}

std::vector<Named> with_names(const Usage& usage, nb::handle op_name) {
  std::vector<Named> each;
  // Without the other libraries' hooks, PyTorch's ops would pass for all of them.
  if (op_name.is_none() || !counts_ops) return each;
  each.reserve(usage.ops.size());
  for (const auto& [id, op] : usage.ops)
    if (op.occurrences || op.allocated || op.peak.bytes)
      each.push_back({nb::cast<nb::str>(op_name(id)), id, op});
  return each;
}

std::vector<Named> by_name(std::vector<Named> each) {
  std::vector<Named> joined;
  const auto compare = [](const Named& a, const Named& b) {
    return PyUnicode_Compare(a.name.ptr(), b.name.ptr());
  };
  std::sort(each.begin(), each.end(), [&](const Named& a, const Named& b) {
    const int order = compare(a, b);
    return order ? order < 0 : a.id < b.id;
  });
  joined.reserve(each.size());
  for (Named& op : each) {
    if (joined.empty() || compare(joined.back(), op))
      joined.push_back(std::move(op));
    else
      add(joined.back().totals, op.totals);
  }
  std::stable_sort(joined.begin(), joined.end(), [](const Named& a, const Named& b) {
    return a.totals.allocated > b.totals.allocated;
  });
  return joined;
}

}  // namespace

void define_op_rows(nb::module_& m) {
  named_op_row.define(m, "NamedOpRow",
                      "name category occurrences flops accessed allocated workspace peak site");
  // An op of no known kind is shown as a kernel.
  for (size_t i = 0; i < kCategories; i++) {
    const nb::object category = nb::cast(i ? static_cast<Category>(i) : Category::kernel);
    category_names[i] = nb::object(category.attr("name")).release();
  }
}

nb::list op_rows(const Usage& usage, nb::handle op_name) {
  return rows(by_name(with_names(usage, op_name)), [](const Named& named) {
    const OpTotals& op = named.totals;
    return named_op_row(named.name, named.category(), op.occurrences, op.flops,
                        op.read + op.written, op.allocated, op.workspace, to_python(op.peak),
                        op.peak_site);
  });
}

}  // namespace devmem
