// A flame graph of what is live at the peak. Callers are above the lines that they call.

const FLAME = {
  leastShare: 0.004,
  longestChain: 4,
  ofLines: { label: "Live at the peak", key: "Colour marks the lines that allocate, below their callers." },
  ofLayers: { label: "All layers", key: "Colour marks what the memory is for, below its layer." },
};

function flameTree(sites, frames, label) {
  const node = (parent, fields) => ({ parent, bytes: 0, own: 0, children: new Map(), ...fields });
  const root = node(null, { label });
  for (const site of sites) {
    // A site with no stacks is its own only frame.
    for (const [bytes, indices, merged] of site.stacks.length ? site.stacks : [[site.bytes, [], 0]]) {
      const path = indices.length ? indices.map((index) => frames[index]).reverse() : [site];
      if (merged) path.unshift({ place: counted(merged, "smaller stack") });
      let at = root;
      root.bytes += bytes;
      for (const frame of path) {
        if (!at.children.has(frame.place)) at.children.set(frame.place, node(at, { frame }));
        at = at.children.get(frame.place);
        at.bytes += bytes;
      }
      at.own += bytes;
    }
  }
  return root;
}

// The frames from `node` down that only pass a library's call on, and so tell nothing apart.
function passingChain(node) {
  const chain = [];
  while (node.frame?.installed && !node.own && node.children.size === 1) {
    chain.push(node);
    [node] = node.children.values();
  }
  return chain;
}

function flameGraph(sites, frames, colourOf, { peak, label, key }) {
  const root = flameTree(sites, frames, label);
  const readout = make("div", { class: "readout" });
  const graph = make("div", { class: "flame", role: "group", "aria-label": "Flame graph of the peak", onkeydown: move });
  const cells = new Map();
  const nameOf = (node) => node.label ?? node.frame.place;

  function describe(node) {
    fill(readout,
      make("div", {}, make("b", {}, size(node.bytes)), muted(`, ${percent(node.bytes, peak)} of the peak`)),
      node === root ? muted(`Choose a frame to zoom in. ${key}`)
        : make("div", {}, nameOf(node), node.frame?.function && [" in ", make("b", {}, node.frame.function)]),
      code(node.frame?.source));
  }

  function cell(node, kind, choose = () => zoom(node)) {
    // A narrow frame loses the end of its text, so the line's number comes first.
    const { function: name, line, file } = node.frame ?? {};
    const short = name ? [`${line} `, make("b", {}, `${name} `), file.replace(/.*\//, "")] : nameOf(node).replace(/.*\//, "");
    const made = button({
      class: kind, tabindex: -1, "aria-label": `${nameOf(node)}, ${size(node.bytes)}`,
      style: node.own ? `--colour: ${colourOf(node.frame.place)}; --own: ${100 * node.own / node.bytes}%` : null,
      onclick: choose, onfocus: () => describe(node), onpointerenter: () => describe(node),
    }, make("span", {}, short, muted(` ${size(node.bytes)}`)));
    cells.set(node, made);
    return made;
  }

  function branch(node, share, top) {
    const chain = node.unfolded || node === top ? [] : passingChain(node);
    const folds = chain.length > FLAME.longestChain;
    const unfold = () => { for (const each of chain) each.unfolded = true; zoom(top, node); };
    const children = [...(folds ? chain.at(-1) : node).children.values()].sort((a, b) => b.bytes - a.bytes);
    const wide = children.filter((child) => child.bytes >= FLAME.leastShare * top.bytes);
    const narrow = children.slice(wide.length);
    const below = wide.map((child) => branch(child, child.bytes / node.bytes, top));
    if (narrow.length) {
      // Zooming in on them together gives each its room.
      const bytes = sum(narrow.map((child) => child.bytes));
      const others = { parent: node, bytes, label: counted(narrow.length, "smaller frame"), children: new Map(narrow.entries()) };
      below.push(make("div", { style: `width: ${100 * bytes / node.bytes}%` }, cell(others, "folded")));
    }
    const own = folds ? cell({ bytes: node.bytes, label: `${chain.length} library frames` }, "folded", unfold)
      : cell(node, node.own ? "allocates" : "");
    return make("div", { style: `width: ${100 * share}%` }, own, make("div", { class: "callees" }, below));
  }

  function zoom(top, focused = top) {
    const above = [];
    cells.clear();
    for (let node = top.parent; node; node = node.parent) above.unshift(make("div", {}, cell(node, "above")));
    fill(graph, above, branch(top, 1, top));
    cells.get(focused).setAttribute("tabindex", 0);
    if (graph.isConnected) cells.get(focused).focus();
  }

  // Up and down go to the caller and the largest callee, and left and right along a level.
  function move(event) {
    const all = [...graph.querySelectorAll("button")];
    const here = event.target.getBoundingClientRect();
    const level = (offset) => all.filter((other) => Math.abs(other.getBoundingClientRect().top - here.top - offset * here.height) < here.height / 2);
    const overlaps = (other) => {
      const box = other.getBoundingClientRect();
      return box.left <= here.left + 0.5 && here.left + 0.5 < box.right;
    };
    const beside = (step) => level(0)[level(0).indexOf(event.target) + step];
    const find = {
      ArrowUp: () => level(-1).find(overlaps), ArrowDown: () => level(1).find(overlaps),
      ArrowLeft: () => beside(-1), ArrowRight: () => beside(1),
    }[event.key];
    if (!find || event.altKey) return;
    event.preventDefault();
    const next = find() ?? event.target;
    moveTabStop(graph, next);
    next.focus();
  }

  zoom(root);
  describe(root);
  return [graph, readout];
}
