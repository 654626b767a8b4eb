// Neighbours and the map, which follow one chosen word. Words are numbers into `data.words`.

const numbers = new Map(data.words.slice(0, data.asked).map((word, number) => [word, number]));
const box = find("#neighbours input"), plane = find("#map svg"), mapped = data.sources.filter((s) => s.map);
const view = { zoom: 1, x: 0, y: 0 };
let chosen;

function numberOf(typed) {
  const plain = typed.trim(), lower = plain.normalize("NFKC").toLowerCase();
  return [typed, plain, lower, lower.replace(/\s+/g, "_")].map((form) => numbers.get(form)).find((n) => n >= 0);
}

function showNeighbours() {
  const lists = data.sources.map((source) => source.neighbours?.[chosen]);
  const votes = (word) => lists.filter((list) => list?.[0].includes(word)).length;
  const item = (word, score) => html("li", { class: votes(word) > 1 ? "agreed" : null },
    html("button", { click: () => choose(data.words[word]) }, data.words[word]),
    html("span", {}, (score / 100).toFixed(2)));
  const body = (source, list) => (list ? html("ol", {}, list[0].map((word, rank) => item(word, list[1][rank])))
    : html("small", {}, source.neighbours ? "It does not have this word." : "It has no list of words."));
  const alike = [...numbers.keys()].filter((word) => word.startsWith(box.value.trim().toLowerCase())).slice(0, 6);
  const missing = `This page holds the ${count(data.asked)} commonest words${alike.length ? `, such as ${alike.join(", ")}` : ", and not this one"}.`;
  find("#neighbours .hint").textContent = chosen === undefined ? missing : "Blue words are named by more than one model.";
  find("#neighbours .cards").replaceChildren(
    ...(chosen === undefined ? [] : data.sources.map((source, index) => card(source.name, body(source, lists[index])))));
}

function choose(word) {
  if (box.value !== word) box.value = word;
  chosen = numberOf(word);
  showNeighbours();
  drawMap();
}

/** Commoner words are labelled first, and a label that would cover another waits for a closer view. */
function drawMap() {
  if (!mapped.length) return;
  const points = mapped[find("#map select").selectedIndex].map, { width, height } = plane.getBoundingClientRect();
  const [x, y] = [scale(points.map((p) => p[1]), 40, width - 40), scale(points.map((p) => p[2]), 24, height - 12)];
  const dots = [], labels = [], taken = [];
  for (const [word, across, down] of [...points].sort((a, b) => (b[0] === chosen) - (a[0] === chosen))) {
    const left = x(across) * view.zoom + view.x, top = y(down) * view.zoom + view.y, text = data.words[word];
    if (left < 0 || left > width || top < 0 || top > height) continue;
    const mark = word === chosen ? "chosen" : null;
    const reach = [...text].reduce((sum, letter) => sum + (letter > "\u2e7f" ? 6 : 3.6), 3);
    dots.push(svg("circle", { cx: left, cy: top, r: mark ? 4 : 2, class: mark }));
    if (taken.some((other) => Math.abs(other.left - left) < other.reach + reach && Math.abs(other.top - top) < 14)) continue;
    taken.push({ left, top, reach });
    labels.push(svg("text", { x: left, y: top - 4, "text-anchor": "middle", class: mark, click: () => choose(text) }, text));
  }
  plane.replaceChildren(...dots, ...labels);
}

function zoom(factor, left = plane.clientWidth / 2, top = plane.clientHeight / 2) {
  const next = Math.min(Math.max(view.zoom * factor, 1), 100), change = next / view.zoom;
  Object.assign(view, { zoom: next, x: left - (left - view.x) * change, y: top - (top - view.y) * change });
  if (next === 1) view.x = view.y = 0;
  drawMap();
}

let grip;
fill(plane, {
  wheel(event) {
    if (!event.ctrlKey && !event.metaKey && view.zoom === 1) return; // The page may still scroll past.
    event.preventDefault();
    const { left, top } = plane.getBoundingClientRect();
    zoom(Math.exp(-Math.max(-60, Math.min(event.deltaY, 60)) / 200), event.clientX - left, event.clientY - top);
  },
  pointerdown: (event) => { grip = event; },
  pointermove(event) {
    if (!event.buttons || !grip || Math.hypot(event.clientX - grip.clientX, event.clientY - grip.clientY) < 4) return;
    view.x += event.clientX - grip.clientX;
    view.y += event.clientY - grip.clientY;
    grip = event;
    drawMap();
  },
  pointerleave: () => { grip = undefined; },
}, []);
for (const button of document.querySelectorAll("#map button")) {
  button.addEventListener("click", () => zoom(Number(button.dataset.zoom)));
}
fill(find("#map select"), { change: () => zoom(0) }, mapped.map((source) => html("option", {}, source.name)));
box.addEventListener("input", () => choose(box.value));
window.addEventListener("resize", drawMap);
find("#map").hidden = !mapped.length;
find("#neighbours").hidden = !data.asked;
choose(data.first_word);
