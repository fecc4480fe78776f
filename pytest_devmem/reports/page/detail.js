// One test: its outcome, its budgets, its comparison, and then its memory by device and window.

const CALL = "call";  // stands for the call phase, where other windows have their index

const devicesOf = (details, window) => (window === CALL ? details : details.windows[window]).devices;
const windowOf = (budget) => budget.window ?? CALL;

// Text from the terminal. Its sentences wrap, and its indented lines keep their columns.
const lines = (text, kind = "") => text && make("pre", { class: kind },
  text.split("\n").map((line) => make("span", { class: line.startsWith(" ") ? null : "sentence" }, `${line}\n`)));

const nextStep = (text) => text && make("p", { class: "next" }, make("b", {}, "Next: "), text);

// Advice quotes code between backticks.
const quoted = (text) => text.split(/`([^`]*)`/).map((part, index) => index % 2 ? code(part) : part);

// A budget's own advice is a heading with indented items, or else one remark.
function budgetAdvice(text) {
  const [head, ...items] = text.split("\n");
  if (!items.length) return head && make("p", { class: "muted" }, quoted(head));
  const tone = head.startsWith("no ") ? "plain" : "accent";
  return [make("h4", {}, head), items.map((item) => make("p", { class: `note ${tone}` }, quoted(item.trim())))];
}

// What the address asks for, or else the place where the test went wrong.
function chooseView(details, asked) {
  const broken = details.budgets.find((budget) => budget.status !== "held" && budget.hasUsage);
  const grown = details.baseline?.changes.find((change) => change.status === "grew");
  let window = broken ? windowOf(broken) : CALL;
  if (asked.window === CALL) window = CALL;
  else if (details.windows[asked.window]) window = Number(asked.window);
  const names = allDevices(details);
  const device = [asked.device, broken?.device, grown?.device, ...names].find((name) => names.includes(name));
  return { window, device };
}

function allDevices(details) {
  return [...new Set([details, ...details.windows].flatMap((each) => Object.keys(each.devices)))];
}

const backButton = () => button({ id: "back", class: "link", onclick: backToList }, "← All tests");

function heading(test) {
  return make("div", { class: "heading" },
    backButton(),
    make("p", { class: "muted" }, breakable(test.file)),
    make("h2", {}, make("a", { href: addressOf({ ...state, test: test.id }), title: `Link to ${test.id}` }, breakable(test.name)), " ", pill(test.outcome)));
}

function budgetCard(budget, view, colourOf) {
  const isShown = budget.device === view.device && windowOf(budget) === view.window;
  const show = () => showView({ device: budget.device, window: windowOf(budget) }, { reveal: true });
  const small = [
    make("span", { class: "hint exactly" }, budget.exactly),
    budget.headroom && make("b", { class: "headroom" }, budget.headroom),
    budget.range && make("span", { class: "hint" }, budget.range),
    budget.hasUsage && !isShown && button({ class: "link", onclick: show }, "Show its memory"),
  ];
  const held = budget.tone === "good";  // It then takes one line, which leaves room for the others.
  return make("li", { class: `budget card ${budget.tone}` },
    make("div", { class: "line" },
      pill(budget.verdict, budget.tone), make("b", { class: "name" }, breakable(budget.name)), make("span", { class: "muted device" }, budget.device),
      held && small, make("span", { class: "against" }, budget.figures)),
    meter(budget.share),
    !held && make("div", { class: "line" }, budget.excess && make("b", { class: "excess" }, budget.excess), small),
    budget.why && make("p", {}, budget.why),
    lines(budget.text),
    budget.causes.map((cause) => lines(cause, "prose")),
    budget.leaked.length && [
      make("h4", {}, "Still live after a collection"),
      siteList(budget.leaked, sum(budget.leaked.map((site) => site.bytes)), colourOf)],
    budget.lines.length && [
      make("h4", {}, budget.kind === "max_transfer" ? "The lines that copied" : "The op's largest call"),
      siteList(budget.lines.map((site) => ({ ...site, arrays: [] })), sum(budget.lines.map((site) => site.bytes)),
        colourOf, budget.kind === "max_transfer" ? "transfer" : "call")],
    nextStep(budget.next),
    budgetAdvice(budget.advice));
}

function growthList(title, items = [], noun) {
  const row = (item) => make("li", { class: "site" },
    make("b", { class: "number excess" }, `+${size(item.bytes)}`),
    make("div", {}, make("span", { class: "place" }, breakable(item.name)), code(item.source)));
  return items.length && [make("h4", {}, title), folded(make("ol", {}), items, row, 5, noun)];
}

function changeCard(change) {
  return make("li", { class: `change card ${toneOf(change.status)}` },
    make("div", { class: "line" },
      pill(change.status), make("b", {}, change.device),
      make("span", { class: "against" }, `${size(change.before)} → ${size(change.after)}`)),
    change.change && make("div", { class: "line" },
      change.status === "same" ? muted(`${change.change}, which does not count`) : make("b", { class: "excess" }, change.change),
      make("span", { class: "hint" }, change.exactly)),
    // The headline repeats the figures, except where it says that the GPU is no longer used.
    change.headline && !change.headline.includes(change.change) && make("p", {}, change.headline),
    change.notes?.map((note) => make("p", {}, note)),
    growthList("Lines that grew", change.sites, "line"),
    change.moved && make("p", { class: "hint" }, `Other lines hold ${size(change.moved)} less, so most of this has only moved.`),
    growthList("Ops that allocate more", change.ops, "op"));
}

function baselineSection({ status, reason, next, withoutWorkspaces, changes = [] }) {
  const why = reason ?? (status === "new" && "The baseline has no entry for this test.");
  const used = changes.filter((change) => change.before || change.after).sort((a, b) => b.after - a.after);
  const equal = used.filter((change) => change.status === "same" && !change.change);
  const moved = used.filter((change) => !equal.includes(change));
  const card = (word, text) => make("li", { class: `card ${toneOf(word)}` }, make("div", { class: "line" }, pill(word), text));
  return section("baseline", "Against the baseline", make("ul", {},
    (why || !used.length) && card(status, why),
    [...moved.filter((change) => change.status === status), ...moved.filter((change) => change.status !== status)].map(changeCard),
    equal.length && card("same", equal.map((change) => `${change.device} ${size(change.after)}`).join(", "))),
    nextStep(next),
    withoutWorkspaces && make("p", { class: "hint" }, "The workspace models have changed, so the peaks were compared without workspaces."));
}

// The call phase and each other window, with its worst verdict on the device.
function windowsOn(details, view) {
  const verdicts = new Map();
  for (const budget of details.budgets.toReversed()) {
    if (budget.device === view.device) verdicts.set(windowOf(budget), budget.status);
  }
  const describe = (window, label, span = []) => ({
    window, label, begin: span[0], end: span[1], usage: devicesOf(details, window)[view.device],
    status: verdicts.get(window), tone: toneOf(verdicts.get(window)), selected: window === view.window,
    choose: () => showView({ ...view, window }),
  });
  const urgency = (each) => ({ bad: 0, unsure: 1 })[each.tone] ?? 2;
  const others = details.windows.map((each, index) => describe(index, each.label, each.spans[view.device]));
  // A block ends after those inside it, and would be lost behind a loop's if it came in that order.
  const peakOf = (each) => each.usage?.peak ?? 0;
  const isRepeat = (each) => /, [\d,]+ of [\d,]+$/.test(each.label);
  others.sort((a, b) => urgency(a) - urgency(b) || isRepeat(a) - isRepeat(b) || peakOf(b) - peakOf(a));
  return [describe(CALL, "The test's call"), ...others];
}

function windowTable(windows) {
  const row = ({ window, label, usage, status, selected, choose }) => make("tr", { class: selected ? "selected" : null, onclick: choose },
    make("td", {}, button({ id: `window-${window}`, class: "bare", "aria-pressed": selected }, breakable(label)), " ", status && pill(status)),
    numberCell(usage ? peakText(usage.peak, usage.basis) : "–"),
    numberCell(usage && usage.basis !== "unmeasured" ? size(usage.retained) : "–"));
  const count = Math.max(6, windows.findIndex((each) => each.selected) + 1);
  return make("div", { class: "windows" }, folded(numberTable("Window", "Peak", "Retained"), windows, row, count, "window"));
}

function deviceTabs(details, view) {
  const tab = (device) => {
    const usage = details.devices[device];
    return button({ id: `device-${device}`, "aria-pressed": device === view.device, onclick: () => showView({ ...view, device }) },
      make("b", {}, device), usage && ` ${peakText(usage.peak, usage.basis)}`);
  };
  return make("div", { class: "tabs", role: "group", "aria-label": "Device" }, allDevices(details).map(tab));
}

function adviceSection(details, device) {
  const advice = details.advice[device] ?? [];
  const none = details.noAdvice[device];
  return (advice.length || none) && section("advice", "Advice on the call's peak",
    advice.map((text) => make("p", { class: "note accent" }, quoted(text))),
    none && make("p", { class: "note plain" }, make("b", {}, "No advice\n"), quoted(none)));
}

function verdicts(details, view, colourOf) {
  const card = (budget) => budgetCard(budget, view, colourOf);
  return make("div", { id: "verdicts" },
    details.reason && make("p", { class: "reason" }, details.reason),
    details.process !== "main" && make("p", { class: "hint" }, `It ran in the process ${details.process}.`),
    details.notes.map((note) => make("p", { class: "note unsure" }, note)),
    lines(details.diagnosis, "note bad"),
    details.budgets.length && section("budgets", "Budgets",
      folded(make("ul", {}), details.budgets, card, 6, "budget")),
    details.baseline && baselineSection(details.baseline));
}

function windowView(test, details, view, windows, colourOf) {
  const { usage, label } = windows.find((each) => each.selected);
  const hasEnded = ["passed", "xpassed"].includes(test.outcome);
  const title = view.window === CALL ? "Figures of the test's call" : ["Figures of ", make("span", { class: "verbatim" }, label)];
  return make("div", { id: "usage" },
    windows.length > 1 && section("", "Windows", windowTable(windows)),
    section("", title, usage ? figures(usage) : make("p", { class: "muted" }, `Nothing was measured on ${view.device} here.`)),
    usage && usageSections(usage, details.frames, colourOf, { hasEnded }));
}

function testView(test, details, asked) {
  if (!details) return [heading(test), baselineSection({ status: test.baseline, reason: test.change, next: test.next_step })];
  const view = chooseView(details, asked);
  const usage = devicesOf(details, view.window)[view.device];
  // A block that did not hold has a chart of its own. Any other is marked on the call's.
  const charted = usage?.timeline ? view.window : CALL;
  const chartedUsage = devicesOf(details, charted)[view.device];
  const timeline = timelineOf(chartedUsage, details.frames);
  const sites = usage?.sites ?? [];
  const colourOf = palette([...timeline?.lines ?? [], ...sites].map((each) => each.place));
  const top = [heading(test), verdicts(details, view, colourOf)];
  if (!view.device) return [top, make("p", { class: "note plain" }, "No figures came from the test's call.")];

  const windows = windowsOn(details, view);
  const limit = details.budgets.find((budget) =>
    budget.device === view.device && windowOf(budget) === charted && budget.line !== null);
  const blocks = charted === CALL ? windows.filter((each) => each.end > each.begin) : [];
  const subject = charted === CALL ? "the test's call" : make("span", { class: "verbatim" }, details.windows[charted].label);
  return make("div", { class: "columns" },
    make("div", {}, top, deviceTabs(details, view),
      timeline && section("timeline", ["Live memory over ", subject],
        chart(timeline, { basis: chartedUsage.basis, colourOf, limit, blocks })),
      view.window === CALL && adviceSection(details, view.device)),
    windowView(test, details, view, windows, colourOf));
}
