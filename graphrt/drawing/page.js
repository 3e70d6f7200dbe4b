"use strict";
// Users' text reaches the document only through textContent.

const data = JSON.parse(document.getElementById("data").textContent);
const [main, nav, search, results, details] =
  ["main", "nav", "#search", "#results", "#details"].map((q) => document.querySelector(q));
const LINE = 15, MOST_RESULTS = 200;
const memory = { title: "Memory" };
const tabs = data.charts.length ? [...data.pictures, memory] : data.pictures;
const boxes = new Map();
let tab = tabs[0], chosen = null, found = new Set(), zoom = 1;

for (const picture of data.pictures) {
  for (const fold of picture.folds) fold.shown = 0;
  picture.boxes.forEach((box, index) => {
    box.picture = picture;
    box.fold = picture.folds.find((f) => f.start <= box.place && box.place < f.start + f.period);
    box.copy = box.fold ? Math.floor((index - box.fold.start) / box.fold.period) : 0;
    const own = box.facts.filter(([, , link]) => !link).map(([, text]) => text);
    box.words = [...box.lines, ...own].join(" ").toLowerCase();
    boxes.set(box.key, box);
  });
}

function add(parent, tag, attributes = {}, text = "") {
  const drawn = tag === "svg" || (parent instanceof SVGElement && parent.tagName !== "foreignObject");
  const element = drawn
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.textContent = text;
  return parent.appendChild(element);
}

function link(parent, key, text) {
  add(parent, "a", { href: "#" }, text).onclick = (event) => {
    event.preventDefault();
    reveal(boxes.get(key));
  };
}

function canvas(width, height) {
  const viewBox = `-4 -4 ${width + 8} ${height + 8}`;
  return add(main, "svg", { viewBox, width: (width + 8) * zoom, height: (height + 8) * zoom });
}

function drawPicture(picture) {
  const { layout } = picture, svg = canvas(...layout.size);
  const tip = add(svg, "marker", {
    id: "tip", viewBox: "0 0 8 8", refX: 8, refY: 4, markerWidth: 7, markerHeight: 7,
    markerUnits: "userSpaceOnUse", orient: "auto",
  });
  add(tip, "path", { d: "M0 0L8 4L0 8z" });
  for (const [x, y, width, height] of layout.frames) {
    add(svg, "rect", { class: "frame", x, y, width, height, rx: 10 });
  }
  const place = chosen?.picture === picture ? chosen.place : null;
  for (const { ends, path } of layout.arrows) {
    const d = `M${path[0]}C${path.slice(1, -1).join(" ")}L${path.at(-1)}`;
    add(svg, "path", { class: ends.includes(place) ? "arrow chosen" : "arrow", d });
  }
  const slowest = picture.boxes.reduce((most, box) => Math.max(most, box.share), 0);
  for (const box of picture.boxes) {
    if (box.copy === (box.fold?.shown ?? 0)) drawBox(svg, box, layout.boxes[box.place], slowest);
  }
  picture.folds.forEach((fold, number) => drawChooser(svg, fold, layout.frames[number]));
}

function drawBox(svg, box, [x, y, width, height], slowest) {
  const classes = ["box", box.kind, box === chosen ? "chosen" : "", found.has(box) ? "found" : ""];
  const group = add(svg, "g", { class: classes.join(" "), tabindex: 0, "data-key": box.key });
  add(group, "rect", { class: "face", x, y, width, height, rx: 5 });
  if (box.share) {
    const length = (width - 8) * box.share / slowest;
    add(group, "rect", { class: "time", x: x + 4, y: y + height - 4, width: length, height: 3 });
  }
  box.lines.forEach((line, n) => add(group, "text", { x: x + width / 2, y: y + (n + 1) * LINE }, line));
  group.onclick = () => choose(box);
  group.onkeydown = (event) => event.key === "Enter" && choose(box);
}

function drawChooser(svg, fold, [x, y]) {
  const holder = add(svg, "foreignObject", { x: x + 6, y: y + 5, width: 170, height: 32 });
  const select = add(holder, "select", { "aria-label": "Which copy of this repeat to show" });
  for (let copy = 0; copy < fold.copies; copy++) {
    add(select, "option", { value: copy }, `× ${fold.copies}, showing ${copy}`);
  }
  select.value = fold.shown;
  select.onchange = () => {
    fold.shown = Number(select.value);
    const twin = (box) => box.place === chosen.place && box.copy === fold.shown;
    choose(chosen?.fold === fold ? tab.boxes.find(twin) : chosen);
  };
}

function drawChart({ title, steps, bars }) {
  add(main, "h2", {}, title);
  const margin = 64, width = Math.max(main.clientWidth - margin - 60, steps * 4), height = 300;
  const total = bars.reduce((most, bar) => Math.max(most, bar.offset + bar.size), 0);
  const svg = canvas(margin + width + 16, height + 46);
  const x = (step) => margin + width * step / steps, y = (bytes) => 8 + height * (1 - bytes / total);
  for (let tick = 0; tick <= 4; tick++) {
    const bytes = Math.round(total * tick / 4), step = Math.round(steps * tick / 4);
    add(svg, "line", { class: "rule", x1: margin, x2: x(steps), y1: y(bytes), y2: y(bytes) });
    add(svg, "text", { x: margin - 6, y: y(bytes) + 4, "text-anchor": "end" }, bytes);
    add(svg, "text", { x: x(step), y: y(0) + 16, "text-anchor": "middle" }, step);
  }
  add(svg, "text", { x: x(steps / 2), y: y(0) + 34, "text-anchor": "middle" }, "step");
  for (const bar of bars) {
    const box = boxes.get(bar.link), top = y(bar.offset + bar.size);
    const rect = add(svg, "rect", {
      class: `bar ${box.kind} ${box === chosen ? "chosen" : ""}`,
      x: x(bar.first), y: top, width: x(bar.last + 1) - x(bar.first),
      height: Math.max(y(bar.offset) - top, 1),
    });
    add(rect, "title", {}, bar.label);
    rect.onclick = () => choose(box);
  }
}

function draw() {
  const { scrollLeft, scrollTop } = main;
  main.replaceChildren();
  if (tab === memory) data.charts.forEach(drawChart);
  else drawPicture(tab);
  main.scrollTo(scrollLeft, scrollTop);
  tabs.forEach((each, n) => nav.children[n].setAttribute("aria-pressed", each === tab));
}

function choose(box) {
  chosen = box;
  details.replaceChildren();
  if (box) {
    add(details, "h2", {}, box.lines[0]);
    const list = add(details, "dl");
    for (const [label, text, key] of box.facts) {
      add(list, "dt", {}, label);
      if (boxes.has(key)) link(add(list, "dd"), key, text);
      else add(list, "dd", {}, text);
    }
  } else {
    for (const note of ["Click a box for its details.", ...data.notes]) add(details, "p", {}, note);
  }
  draw();
}

function reveal(box) {
  tab = box.picture;
  if (box.fold) box.fold.shown = box.copy;
  choose(box);
  centre(main.querySelector(".box.chosen"));
}

// scrollIntoView would also scroll a notebook that holds this page.
function centre(element) {
  const inner = element.getBoundingClientRect(), outer = main.getBoundingClientRect();
  main.scrollBy(
    inner.left + inner.width / 2 - outer.left - outer.width / 2,
    inner.top + inner.height / 2 - outer.top - outer.height / 2,
  );
}

function show(next) {
  tab = next;
  choose(null);
  main.scrollTo(0, 0);
  if (tab.boxes?.length) centre(main.querySelector(".box"));
}

search.oninput = () => {
  const terms = search.value.toLowerCase().split(/\s+/).filter(Boolean);
  const matches = (box) => terms.length && terms.every((term) => box.words.includes(term));
  found = new Set([...boxes.values()].filter(matches));
  results.replaceChildren();
  if (terms.length) add(results, "h2", {}, `${found.size} found`);
  for (const box of [...found].slice(0, MOST_RESULTS)) link(results, box.key, box.lines.join(" · "));
  draw();
};
search.onkeydown = (event) => {
  const order = [...found];
  if (event.key === "Enter" && order.length) reveal(order[(order.indexOf(chosen) + 1) % order.length]);
};
for (const [id, factor] of [["smaller", 0.8], ["larger", 1.25]]) {
  document.getElementById(id).onclick = () => {
    const middle = (main.scrollTop + main.clientHeight / 2) * factor;
    zoom *= factor;
    draw();
    main.scrollTop = middle - main.clientHeight / 2;
  };
}
for (const each of tabs) add(nav, "button", {}, each.title).onclick = () => show(each);
document.title = document.querySelector("h1").textContent = data.title;
show(tab);
