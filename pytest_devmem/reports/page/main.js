// Keeps the view in the address, so that it can be linked to and survives a reload.

const FIELDS = ["test", "device", "window", "q", "show", "sort", "theme"];
const narrow = matchMedia("(max-width: 1000px)");  // Then the list and a test take turns.
const state = {};
let drawn = null;  // what the pane of details shows, or is about to

function addressOf(fields) {
  return `#${new URLSearchParams(Object.entries(fields).filter(([, value]) => value !== ""))}`;
}

function readAddress() {
  const found = new URLSearchParams(location.hash.slice(1));
  for (const field of FIELDS) state[field] = found.get(field) ?? "";
  byId("filter").value = state.q;
  byId("sort").value = ORDERS.has(state.sort) ? state.sort : "";
}

// A `step` is a change that the browser's Back button undoes.
function change(fields, { step = false } = {}) {
  Object.assign(state, fields);
  if (step) history.pushState({ isStep: true }, "", addressOf(state));
  const updated = update();
  // This comes last, since Safari throws if a key that is held down changes the address too often.
  history.replaceState(history.state, "", addressOf(state));
  return updated;
}

async function update() {
  document.documentElement.style.colorScheme = state.theme;
  for (const count of document.querySelectorAll("[data-tag]")) {
    count.setAttribute("aria-pressed", count.dataset.tag === state.show);
  }
  updateList();
  document.body.classList.toggle("opened", Boolean(state.test));
  const test = state.test ? tests.find((each) => each.id === state.test) : list.matches[0];
  markRow(test);
  await updateDetail(test);
}

async function updateDetail(test) {
  const pane = byId("detail");
  const wanted = { test, id: state.test, device: state.device, window: state.window };
  if (drawn && Object.keys(wanted).every((key) => wanted[key] === drawn[key])) return;
  const isSameTest = drawn?.test === test;
  drawn = wanted;
  pane.setAttribute("aria-busy", "true");
  const details = test && await detailsOf(test);
  if (drawn !== wanted) return;  // Another test was chosen while this one was unpacked.
  const focused = pane.contains(document.activeElement) && document.activeElement;
  const scrolled = pane.scrollTop;
  fill(pane, test ? testView(test, details, wanted) : state.test && make("div", { class: "heading" },
    backButton(),
    make("p", { class: "note unsure" }, `This report has no test ${state.test}`)));
  pane.scrollTop = isSameTest ? scrolled : 0;
  if (focused) (byId(focused.id) ?? pane).focus({ preventScroll: true });
  pane.setAttribute("aria-busy", "false");
}

async function showView(view, { reveal = false } = {}) {
  await change({ test: drawn.test.id, device: view.device, window: String(view.window) });
  if (!reveal) return;
  byId("usage").scrollIntoView({ block: "start" });
  byId(`window-${view.window}`)?.focus({ preventScroll: true });
}

const select = (test, options) => change({ test: test.id, device: "", window: "" }, options);
const refilter = (fields) => change({ test: "", device: "", window: "", ...fields });

function backToList() {
  if (narrow.matches && history.state?.isStep) return history.back();
  const { test } = drawn;
  if (narrow.matches) refilter({});
  (markRow(test) ?? byId("filter")).focus();
}

byId("tests").addEventListener("click", async (event) => {
  const row = event.target.closest("a");
  if (!row || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  await select(row.test, { step: true });
  if (narrow.matches) scrollTo(0, 0);
  // A click with no count of presses came from the keyboard.
  if (narrow.matches || !event.detail) byId("detail").focus({ preventScroll: true });
});

// The keys work on the list, and also while nothing has the focus, as on a page that has just opened.
function moveInList(event) {
  const rows = byId("tests");
  const row = rows.contains(event.target) ? event.target : rows.querySelector("[tabindex='0']");
  if (!row || event.altKey || event.ctrlKey || event.metaKey) return;
  if (event.key === "Enter" && row !== event.target) return row.click();
  const at = list.matches.indexOf(row.test);
  const index = { ArrowDown: at + 1, ArrowUp: at - 1, Home: 0, End: list.matches.length - 1 }[event.key];
  const test = list.matches[index];
  if (!test) return;
  event.preventDefault();
  if (index === list.shown) showRows(list.shown + ROWS);
  showRowOf(test);
  const next = index < list.shown ? rows.children[index] : list.extra;
  if (narrow.matches) moveTabStop(rows, next);
  else select(test);
  next.focus();
}

byId("tests").addEventListener("keydown", moveInList);
document.addEventListener("keydown", (event) => {
  if (event.target === document.body && byId("list").checkVisibility()) moveInList(event);
});

byId("filter").addEventListener("input", (event) => refilter({ q: event.target.value }));
byId("filter").addEventListener("keydown", (event) => {
  if (!["ArrowDown", "Enter"].includes(event.key) || event.isComposing) return;
  event.preventDefault();
  byId("tests").querySelector("[tabindex='0']")?.focus();
});
byId("sort").addEventListener("input", (event) => refilter({ sort: event.target.value }));
byId("more").addEventListener("click", () => {
  const first = list.shown;
  showRows(2 * list.shown);
  markRow(drawn.test);
  if (byId("more").hidden) byId("tests").children[first].focus();
});
byId("counts").addEventListener("click", (event) => {
  const tag = event.target.closest("[data-tag]")?.dataset.tag;
  if (tag) refilter({ show: tag === state.show ? "" : tag });
});
byId("about-open").addEventListener("click", () => byId("about").showModal());
byId("theme").addEventListener("click", () => {
  const isDark = state.theme ? state.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  change({ theme: isDark ? "light" : "dark" });
});

document.addEventListener("keydown", (event) => {
  if (byId("about").open || event.target === byId("filter") || event.ctrlKey || event.metaKey) return;
  if (event.key === "Escape" && byId("detail").contains(event.target)) backToList();
  if (event.key !== "/") return;
  event.preventDefault();
  if (narrow.matches) refilter({});
  byId("filter").focus();
});

addEventListener("popstate", () => {
  const left = drawn.test;
  readAddress();
  update();
  if (narrow.matches && !state.test) markRow(left)?.focus();
});

readAddress();
update();
byId("tests").querySelector("[aria-current]")?.scrollIntoView({ block: "nearest" });
