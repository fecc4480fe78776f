// The figures of one window on one device.

const COLOURS = 8;
const LISTED = 8;

// A line has one colour in the chart, in the flame graph and in the lists.
function palette(places) {
  const order = [...new Set(places)].slice(0, COLOURS);
  return (place) => order.includes(place) ? `var(--line-${order.indexOf(place)})` : "var(--line-other)";
}

function figures(usage) {
  if (usage.basis === "unmeasured") return make("p", { class: "note bad" }, "This device is unmeasured, so its true figures are not known.");
  const figure = (name, value, ...notes) => make("div", {},
    make("dt", {}, name), make("dd", {}, value), present(notes).map((note) => make("dd", { class: "hint" }, note)));
  const [low, high] = usage.bounds ?? [];
  return make("dl", { class: "figures" },
    figure("Peak", peakText(usage.peak, usage.basis), `${grouped(usage.peak)} B, ${usage.basis}`,
      low !== high && `from ${size(low)} to ${high === null ? "no known bound" : size(high)}`),
    usage.reserved && figure("Reserved", size(usage.reserved)),
    figure("Retained", size(usage.retained)),
    figure("Allocated in all", size(usage.total)),
    figure("Allocations", grouped(usage.allocations)),
    usage.transferred && figure("Transferred", size(usage.transferred)));
}

// `whole` is the figure that the sites are part of. A result keeps only the largest of some lists.
function siteList(sites, whole, colourOf, noun = "block") {
  const array = ([label, bytes, holder], site) => make("li", {},
    label, site.arrays.length > 1 && `, ${size(bytes)}`, holder && [", held by ", make("b", {}, holder)]);
  const item = (site) => {
    const unlisted = site.arrays.length && site.bytes - sum(site.arrays.map(([, bytes]) => bytes));
    return make("li", { class: "site" },
      make("div", { class: "number" }, make("b", {}, size(site.bytes)), make("div", { class: "hint" }, percent(site.bytes, whole))),
      make("div", { style: `border-color: ${colourOf(site.place)}` },
        make("div", {}, make("span", { class: "place" }, breakable(site.place)), " ", make("span", { class: "hint whole" }, counted(site.blocks, noun))),
        code(site.source),
        make("ul", { class: "hint" },
          site.arrays.map((each) => array(each, site)),
          unlisted > 0 && make("li", {}, `and ${size(unlisted)} in smaller arrays`),
          site.callers.map((line) => make("li", { class: "caller" }, line.trim())))));
  };
  const unlisted = whole - sum(sites.map((site) => site.bytes));
  return [
    folded(make("ol", {}), sites, item, LISTED, "line"),
    unlisted > 0 && make("p", { class: "hint" }, `and ${size(unlisted)} at lines that the report does not keep`),
  ];
}

function composition(usage) {
  return make("table", {}, usage.composition.map(([part, bytes]) => make("tr", {},
    make("td", { class: "whole" }, part),
    make("td", { class: "wide accent" }, meter(bytes / usage.peak)),
    make("td", { class: "number" }, size(bytes)),
    make("td", { class: "number muted" }, percent(bytes, usage.peak)))));
}

const numberCell = (text) => make("td", { class: "number" }, text);

// The first column is a name, and the others are numbers.
const numberTable = (...heads) => make("table", {},
  make("tr", {}, heads.map((head, index) => make("th", { class: index ? "number" : null }, head))));

function opTable(ops) {
  const row = ([name, calls, allocated, largest]) => make("tr", {},
    make("td", {}, breakable(name)), [grouped(calls), size(allocated), size(largest)].map(numberCell));
  return folded(numberTable("Op", "Calls", "Allocated", "Largest call"), ops, row, LISTED, "op");
}

// Each part of a module's path is a frame, and the roles of its memory lie below it.
function layerGraph(usage) {
  const frames = [];
  const frame = (place) => frames.push({ place }) - 1;
  const stacks = usage.modules.flatMap(([path, roles]) =>
    roles.map(([role, bytes]) => [bytes, [role, ...path.split(".").reverse()].map(frame), 0]));
  const colourOf = palette(usage.modules.flatMap(([, roles]) => roles.map(([role]) => role)));
  return flameGraph([{ stacks }], frames, colourOf, { peak: usage.peak, ...FLAME.ofLayers });
}

function layerTable(modules) {
  const row = ([path, roles]) => make("tr", {},
    make("td", {}, path, make("div", { class: "hint" }, roles.map(([role, bytes]) => `${role} ${size(bytes)}`).join(", "))),
    numberCell(size(sum(roles.map(([, bytes]) => bytes)))));
  return folded(numberTable("Layer", "Size"), modules, row, 5, "layer");
}

function usageSections(usage, frames, colourOf, { hasEnded }) {
  return [
    usage.composition.length && section("composition", "What the peak is made of", composition(usage),
      usage.leftOut && make("p", { class: "hint" }, usage.leftOut)),
    usage.modules.length && section("layers", "The peak by layer", layerGraph(usage), layerTable(usage.modules)),
    usage.peak && usage.sites.length && section("at-peak", "Live at the peak",
      flameGraph(usage.sites, frames, colourOf, { peak: usage.peak, ...FLAME.ofLines }), siteList(usage.sites, usage.peak, colourOf)),
    usage.retainedSites.length && section("retained", "Still live at the end",
      !hasEnded && make("p", { class: "hint" }, "The test did not pass. If it raised an exception, the traceback keeps its arrays alive."),
      siteList(usage.retainedSites, usage.retained, colourOf)),
    usage.ops.length && section("ops", "Ops", opTable(usage.ops)),
  ];
}
