// Reads what rows.py and details.py have embedded.

const data = JSON.parse(byId("data").textContent);

// Each has the fields of `Row`, its `index`, and its id split into `file` and `name`.
const tests = data.columns.id.picks.map((_, index) => ({ index }));
for (const [field, { values, picks }] of Object.entries(data.columns)) {
  tests.forEach((test, index) => { test[field] = values[picks[index]]; });
}
for (const test of tests) {
  const id = test.readable ?? test.id;
  const cut = id.indexOf("::");
  [test.file, test.name] = cut < 0 ? ["", id] : [id.slice(0, cut), id.slice(cut + 2)];
}

const batches = new Map();

async function unpack(text) {
  const bytes = Uint8Array.from(atob(text), (character) => character.charCodeAt(0));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"));
  const batch = await new Response(stream).json();
  for (const frame of batch.frames) frame.place = `${frame.file}:${frame.line}`;
  return batch;
}

// A test's details, with the `frames` that they refer to. An entry with no test has none.
async function detailsOf(test) {
  if (test.outcome === "not run") return null;
  const number = Math.floor(test.index / data.batch);
  if (!batches.has(number)) {
    batches.set(number, unpack(document.querySelectorAll("script.batch")[number].textContent));
  }
  const batch = await batches.get(number);
  return { ...batch.tests[test.index % data.batch], frames: batch.frames };
}

function runningTotals(steps) {
  let total = 0;
  return steps.map((step) => total += step);
}

// Gives the `lines` that have a band of their own, the number of events, and the `points`.
// A point has the bytes of each line and then of all others, and covers the events (from, to].
function timelineOf(usage, frames) {
  const packed = usage?.timeline;
  if (!packed) return null;
  const bands = packed.bands.map((row) => runningTotals(row.map((index) => packed.steps[index])));
  const events = packed.events ? runningTotals(packed.events) : bands[0].map((_, index) => index + 1);
  const length = packed.length ?? events.length;
  const edge = (index) => {
    if (index === 0) return 0;
    return index === events.length ? length : Math.floor((events[index - 1] + events[index] - 1) / 2);
  };
  const points = events.map((event, index) => {
    const [frame, op] = packed.origins?.[packed.originOf[index]] ?? [];
    const parts = bands.map((band) => band[index]);
    return {
      event, from: edge(index), to: edge(index + 1), parts, bytes: sum(parts),
      frame: frames[frame], op, freed: packed.freed?.[index],
    };
  });
  return { lines: (packed.lines ?? []).map((index) => frames[index]), length, points, hasEvents: Boolean(packed.events) };
}
