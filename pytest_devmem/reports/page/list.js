// The list of tests. Only its first rows are drawn, so that a large suite opens at once.

const ROWS = 100;
const BY_NAME = new Intl.Collator("en", { numeric: true });
const largest = (field) => (a, b) => b[field] - a[field];
const ORDERS = new Map([
  ["", (a, b) => a.rank - b.rank || b.peak - a.peak],
  ["peak", largest("peak")],
  ["share", largest("share")],
  ["growth", largest("growth")],
  ["retained", largest("retained")],
  ["name", (a, b) => BY_NAME.compare(a.id, b.id)],
]);
const list = { matches: [], shown: 0, query: null, extra: null };

function testRow(test) {
  const peaks = test.devices.map(([device, basis], index) =>
    make("span", { class: index ? "muted" : "first" }, muted(device), " ", peakText(test.peaks[index], basis)));
  const fact = (tone, ...parts) => make("span", { class: `fact ${tone}` }, parts);
  const row = make("a", { class: `test ${test.tone}`, href: addressOf({ test: test.id }), tabindex: -1 },
    make("span", { class: "who" },
      make("b", { class: "name" }, breakable(test.name)), " ",
      make("span", { class: `outcome ${toneOf(test.outcome)}` }, test.outcome),
      make("span", { class: "hint file" }, breakable(test.file), test.baseline === "new" && " · new to the baseline")),
    make("span", { class: "peaks number" }, peaks),
    make("span", { class: "facts" },
      test.verdict && fact(toneOf(test.verdict), meter(test.share),
        make("span", { class: "verdict" }, muted(`${test.budget} `), make("span", { class: "together" }, test.figures),
          test.other_budgets && muted(` +${grouped(test.other_budgets)}\u00a0more`))),
      !["", "same", "new"].includes(test.baseline) && fact(toneOf(test.baseline),
        make("span", { class: "compared" }, test.baseline, test.change && `: ${test.change}`)),
      state.sort === "retained" && test.retained && fact("plain", `${size(test.retained)} left behind`)));
  row.test = test;
  return row;
}

function showRows(count) {
  list.extra?.remove();
  list.extra = null;
  byId("tests").append(...list.matches.slice(list.shown, count).map(testRow));
  list.shown = byId("tests").childElementCount;
  byId("more").hidden = list.shown === list.matches.length;
  const none = tests.length ? "No test matches." : "No test was measured.";
  byId("shown").textContent = list.matches.length ? `${grouped(list.shown)} of ${grouped(list.matches.length)} shown` : none;
}

// A link can lead to a test far down the list. Its row is added alone, since thousands are slow.
function showRowOf(test) {
  if (list.matches.indexOf(test) >= list.shown && list.extra?.test !== test) {
    list.extra?.remove();
    byId("tests").append(list.extra = testRow(test));
    list.extra.scrollIntoView({ block: "nearest" });
  }
}

// Draws the list again if its filter or its order has changed.
function updateList() {
  const query = JSON.stringify([state.q, state.show, state.sort]);
  if (query === list.query) return;
  const words = state.q.toLowerCase().split(/\s+/).filter(Boolean);
  const textOf = (test) => test.text ??=
    `${test.id} ${test.readable ?? ""} ${test.tags.map((tag) => tag.split(":")[1])} ${test.devices.map(([name]) => name)}`.toLowerCase();
  const matches = tests.filter((test) =>
    (!state.show || test.tags.includes(state.show)) && words.every((word) => textOf(test).includes(word)));
  Object.assign(list, { query, shown: 0, matches: matches.sort(ORDERS.get(state.sort) ?? ORDERS.get("")) });
  fill(byId("tests"));
  showRows(ROWS);
  byId("tests").parentNode.scrollTop = 0;
}

// The list is one tab stop: the selected row, or else the first.
function markRow(test) {
  const rows = byId("tests");
  showRowOf(test);
  const row = [...rows.children].find((each) => each.test === test);
  rows.querySelector("[aria-current]")?.removeAttribute("aria-current");
  row?.setAttribute("aria-current", "true");
  moveTabStop(rows, row ?? rows.firstChild);
  return row;
}
