// Live memory over a test's allocations and frees, stacked by the line that allocated it.

const CHART = { height: 200, top: 16, left: 62, right: 6, lanes: 4, marks: 200 };

// Round steps in the unit that `most` is shown in.
function sizeTicks(most) {
  const power = powerOf(most / 2);
  const step = Math.max(1, 2 ** Math.ceil(Math.log2(most / 1024 ** power / 5)));
  const count = Math.floor(most / 1024 ** power / step);
  return Array.from({ length: count + 1 }, (_, index) => {
    const bytes = index * step * 1024 ** power;
    return [bytes, bytes ? `${bytes / 1024 ** powerOf(bytes)} ${UNITS[powerOf(bytes)]}` : "0"];
  });
}

function bandPath(points, band, x, y) {
  const below = (point) => sum(point.parts.slice(0, band));
  const upper = points.map((point) => `V${y(below(point) + point.parts[band])}H${x(point.to)}`);
  const lower = points.map((point) => `V${y(below(point))}H${x(point.from)}`).reverse();
  return `M${x(0)} ${y(0)}${upper.join("")}${lower.join("")}Z`;
}

// Puts the blocks in rows in which none overlaps another. Earlier ones have the first choice.
function lanesOf(blocks) {
  const lanes = Array.from({ length: CHART.lanes }, () => []);
  for (const block of blocks.slice(0, CHART.marks)) {
    const isClear = (other) => other.end <= block.begin || other.begin >= block.end;
    lanes.find((lane) => lane.every(isClear))?.push(block);
  }
  return lanes.filter((lane) => lane.length);
}

function blockMarks(blocks, length) {
  const lanes = lanesOf(blocks);
  const unmarked = blocks.length - lanes.flat().length;
  // The table of windows has the same buttons for the keyboard.
  const mark = (block) => button({
    class: `block ${block.tone}`, tabindex: -1, title: block.label, "aria-pressed": block.selected,
    style: `left: ${100 * block.begin / length}%; width: ${100 * (block.end - block.begin) / length}%`,
    onclick: block.choose,
  }, block.label);
  return lanes.length && make("div", { class: "lanes", style: `margin: 0 ${CHART.right}px 0 ${CHART.left}px` },
    lanes.map((lane) => make("div", {}, lane.map(mark))),
    unmarked && make("p", { class: "muted" }, `No room to mark ${counted(unmarked, "more block")}.`));
}

function describePoint(point, timeline, isPeak) {
  const when = timeline.hasEvents && `event ${grouped(point.event)} of ${grouped(timeline.length)}`;
  const isStretch = timeline.length > timeline.points.length;
  const [rose, fell] = isStretch ? ["It rose most by ", "It fell most in what "] : ["Allocated by ", "Freed what "];
  const change = point.freed ? fell : rose;
  return [
    make("div", {}, make("b", {}, size(point.bytes)), isPeak ? " at the peak" : " live", when && muted(`, ${when}`)),
    point.frame && make("div", {},
      change, make("b", {}, point.op), point.freed ? " had allocated at " : " at ", point.frame.place),
    code(point.frame?.source),
  ];
}

// `limit` is the budget on the whole peak, if any. `blocks` have `begin` and `end` in events.
function chart(timeline, { basis, colourOf, limit, blocks }) {
  const { points, lines, length } = timeline;
  const peak = Math.max(...points.map((point) => point.bytes));
  const peakIndex = points.findIndex((point) => point.bytes === peak);
  // A limit far above the peak would flatten the curve, so it is then only named.
  const drawsLimit = limit && limit.line <= 3 * peak;
  const most = Math.max(peak, drawsLimit ? limit.line : 0, 1);
  const bands = [...lines.map((line) => line.place), lines.length ? "other lines" : "all lines"]
    .map((place, index) => ({ place, index, colour: colourOf(place), value: make("b", {}) }))
    .filter((band) => points.some((point) => point.parts[band.index]));
  const readout = make("div", { class: "readout" });
  const cursor = make("g", { class: "cursor" }, make("line", { y1: CHART.top, y2: CHART.height }), make("circle", { r: 4 }));
  const svg = make("svg", { height: CHART.height + 22, "aria-hidden": true });
  let width = 0, current = peakIndex;
  const x = (event) => CHART.left + event / length * (width - CHART.left - CHART.right);
  const y = (bytes) => CHART.height - bytes / most * (CHART.height - CHART.top);
  const middle = (point) => x((point.from + point.to) / 2);

  function point(index) {
    current = Math.max(0, Math.min(points.length - 1, index));
    const at = points[current];
    cursor.setAttribute("transform", `translate(${middle(at)} 0)`);
    cursor.lastChild.setAttribute("cy", y(at.bytes));
    for (const band of bands) band.value.textContent = size(at.parts[band.index]);
    fill(readout, describePoint(at, timeline, current === peakIndex));
    plot.setAttribute("aria-valuenow", current);
    plot.setAttribute("aria-valuetext", [...readout.children].map((line) => line.textContent).join(". "));
  }

  function draw() {
    width = plot.clientWidth;
    const [left, right, bottom] = [x(0), x(length), CHART.height];
    const level = (bytes) => ({ x1: left, x2: right, y1: y(bytes), y2: y(bytes) });
    const chosen = blocks.find((block) => block.selected);
    fill(svg,
      chosen && make("rect", { class: "chosen", x: x(chosen.begin), width: x(chosen.end) - x(chosen.begin), y: 0, height: bottom }),
      sizeTicks(most).map(([bytes, label]) => [
        make("line", { class: "grid", ...level(bytes) }),
        make("text", { class: "tick", x: left - 8, y: y(bytes) + 4, "text-anchor": "end" }, label)]),
      bands.map((band) => make("path", { class: "band", fill: band.colour, d: bandPath(points, band.index, x, y) })),
      drawsLimit && make("line", { class: `limit ${toneOf(limit.status)}`, ...level(limit.line) }),
      make("path", { class: "peak", d: `M${middle(points[peakIndex])} ${y(peak) - 5}l-5 -8h10z` }),
      make("text", { class: "tick", x: left, y: bottom + 16 }, "allocations and frees, in order"),
      timeline.hasEvents && make("text", { class: "tick", x: right, y: bottom + 16, "text-anchor": "end" }, grouped(length)),
      cursor);
    point(current);
  }

  function follow(event) {
    const offset = event.clientX - plot.getBoundingClientRect().left;
    point(points.findLastIndex((each) => x(each.from) <= offset));
  }

  const plot = make("div", {
    class: "plot", tabindex: 0, role: "slider", "aria-label": "Moment of the test",
    "aria-valuemin": 0, "aria-valuemax": points.length - 1,
    onpointermove: follow,
    onpointerdown: follow,
    onpointerleave: (event) => event.pointerType === "mouse" && point(peakIndex),
    onkeydown(event) {
      const index = { ArrowLeft: current - 1, ArrowRight: current + 1, Home: 0, End: points.length }[event.key];
      if (index === undefined || event.altKey) return;
      event.preventDefault();
      point(index);
    },
  }, svg);
  // It is drawn in pixels, and not scaled, so that its text is as large on a phone as anywhere.
  new ResizeObserver(() => plot.clientWidth && plot.clientWidth !== width && draw()).observe(plot);
  return [
    make("p", { class: "key" },
      make("span", { class: "peak" }, basis === "unmeasured" ? `${size(peak)} was seen` : `peak ${peakText(peak, basis)}`),
      limit && make("span", { class: `limit ${toneOf(limit.status)}` },
        `max_peak ${size(limit.line)}`, !drawsLimit && muted(", far above"))),
    plot,
    blockMarks(blocks, length),
    readout,
    make("ul", { class: "legend" }, bands.map((band) =>
      make("li", {}, swatch(band.colour), make("span", {}, breakable(band.place)), band.value))),
    length > points.length && make("p", { class: "hint" },
      `Each of the ${points.length} steps is the fullest moment of about ${counted(Math.round(length / points.length), "event")}.`),
  ];
}

const swatch = (colour) => make("i", { class: "swatch", style: `background: ${colour}` });
