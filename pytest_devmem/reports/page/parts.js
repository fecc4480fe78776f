// Small pieces that every view is built from.

const SVG_TAGS = new Set(["svg", "g", "path", "line", "rect", "circle", "text"]);
const UNITS = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];
const byId = (id) => document.getElementById(id);

// Leaves out what a condition has turned off, as in `list.length && make(...)`.
const present = (children) => children.flat(Infinity).filter(Boolean);

// Children are appended as nodes or as text, so nothing from a test is ever parsed as HTML.
function make(tag, attributes, ...children) {
  const node = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [key, value] of Object.entries(attributes)) {
    if (key.startsWith("on")) node.addEventListener(key.slice(2), value);
    else if (value !== null && value !== undefined) node.setAttribute(key, value);
  }
  for (const child of present(children)) node.append(child);
  return node;
}

const fill = (node, ...children) => node.replaceChildren(...present(children));
const button = (attributes, ...children) => make("button", { type: "button", ...attributes }, children);
const muted = (...children) => make("span", { class: "muted" }, children);
const code = (text) => text && make("code", {}, text);
const toneOf = (word) => data.tones[word] ?? "plain";
const pill = (word, tone = toneOf(word)) => make("span", { class: `pill ${tone}` }, word);
const section = (name, title, ...children) =>
  make("section", { class: name }, make("h3", {}, title), children);
const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);

// Python rounds a tie to the even digit, and `toFixed` does not.
const ROUNDERS = [0, 1, 2].map((digits) => new Intl.NumberFormat("en", {
  minimumFractionDigits: digits, maximumFractionDigits: digits,
  roundingMode: "halfEven", useGrouping: false,
}));
const GROUPED = new Intl.NumberFormat("en");
const grouped = (number) => GROUPED.format(number);
const counted = (count, noun) => `${grouped(count)} ${noun}${count === 1 ? "" : "s"}`;
const percent = (part, whole) => `${ROUNDERS[0].format(part / (whole || 1) * 100)}%`;

function powerOf(bytes) {
  let power = 0;
  while (power < UNITS.length - 1 && bytes >= 1024 ** (power + 1)) power++;
  return power;
}

// The twin of `format_size` in model/sizes.py.
function size(bytes) {
  const power = powerOf(bytes);
  const value = bytes / 1024 ** power;
  const digits = !power || value >= 99.95 ? 0 : value >= 9.995 ? 1 : 2;
  return `${ROUNDERS[digits].format(value)} ${UNITS[power]}`;
}

function peakText(bytes, basis) {
  return basis === "unmeasured" ? basis : (basis === "estimated" ? "~" : "") + size(bytes);
}

// Lets a long name break after a separator, before it has to break inside a word.
const breakable = (text) => text.split(/(?<=::|[/_[,-])/).map((part) => [part, make("wbr", {})]);

// A budget's bar. Past the limit it is rescaled, and a notch shows where the limit is.
function meter(share) {
  return share >= 0 && make("span", { class: "meter", "aria-hidden": true },
    make("i", { style: `width: ${100 * Math.min(share, 1)}%` }),
    share > 1 && make("u", { style: `left: ${100 / share}%` }));
}

// Adds the first `count` items to `parent`, and gives it with a button for the rest.
function folded(parent, items, draw, count, noun) {
  let shown = 0;
  const more = button({ class: "link rest", onclick: () => show(500) });
  function show(further) {
    parent.append(...items.slice(shown, shown += further).map(draw));
    more.hidden = shown >= items.length;
    more.textContent = more.hidden ? "" : `and ${counted(items.length - shown, `more ${noun}`)}`;
  }
  show(count);
  return [parent, more];
}

// Moves the one tab stop of a group of controls, such as the list's rows, to `node`.
function moveTabStop(group, node) {
  group.querySelector("[tabindex='0']")?.setAttribute("tabindex", -1);
  node?.setAttribute("tabindex", 0);
}
