// The table, and the training curves.

function intervalBar(row, column) {
  const x = scale(column.flatMap((other) => (other.interval ? [...other.interval, other.score] : [])), 3, 77);
  return svg("svg", { width: 80, height: 7, "aria-hidden": true },
    svg("line", { x1: x(row.interval[0]), x2: x(row.interval[1]), y1: 3.5, y2: 3.5 }),
    svg("circle", { cx: x(row.score), cy: 3.5, r: 2 }));
}

function scoreCell(row, column) {
  if (row.score === null) return html("td", { class: "none", title: row.note }, "n/a");
  const span = (pair) => pair.map((value) => value.toFixed(3)).join(" to ");
  const gap = row.behind && row.standing !== "best" ? ` It is ${span(row.behind)} behind the best.` : "";
  const title = row.note ?? `By itself it covers ${count(row.own_covered)} items.${gap}`;
  return html("td", { class: row.standing, title },
    row.score.toFixed(row.score < 10 ? 3 : 1),
    row.interval ? [html("small", {}, span(row.interval)), intervalBar(row, column)] : null);
}

function showTable() {
  const scored = [...data.sources, ...data.baselines];
  const columns = data.headings.map((_, index) => scored.map((source) => source.rows[index]));
  const heading = (first, ...rest) =>
    html("th", { scope: "col" }, first, rest.map((line) => html("small", {}, line)));
  const size = (about) => `${about.model}, ${about.vocab_size ? `${count(about.vocab_size)} ×` : "width"} ${about.dim}`;
  const line = ({ name, about, rows }) => html("tr", {},
    html("th", { scope: "row" }, name, html("small", {}, about.dim === null ? "baseline" : size(about))),
    rows.map((row, index) => scoreCell(row, columns[index])),
    [about.parameters, about.words_per_second].map((number) => html("td", {}, number === null ? "" : short(number))));
  find("#scores table").append(
    html("thead", {}, html("tr", {}, heading("Model"), data.headings.map((lines) => heading(...lines)),
      heading("Size", "parameters"), heading("Speed", "words a second"))),
    html("tbody", {}, scored.map(line)));
  find("#scores .notes").append(...data.notes.map((note) => html("li", {}, note)));
}

function drawCurves({ step, valid }) {
  const [steps, losses] = [0, 1].map((axis) => [...step, ...valid].map((point) => point[axis]));
  const x = scale([0, ...steps], 44, 330), y = scale(losses, 130, 10), last = Math.max(...steps);
  const label = (text, left, top, anchor = "end") => svg("text", { x: left, y: top, "text-anchor": anchor }, text);
  return svg("svg", { viewBox: "0 0 340 152", role: "img", "aria-label": "Loss by step" },
    [Math.min(...losses), Math.max(...losses)].flatMap((loss) => [
      svg("line", { class: "axis", x1: 44, x2: 330, y1: y(loss), y2: y(loss) }),
      label(loss.toPrecision(3), 40, y(loss) + 4)]),
    label("0", 44, 146, "start"), label(`${count(last)} steps`, 330, 146),
    svg("polyline", { class: "curve", points: step.map(([at, loss]) => `${x(at)},${y(loss)}`).join(" ") }),
    valid.map(([at, loss]) => svg("circle", { class: "held-out", cx: x(at), cy: y(loss), r: 3 },
      svg("title", {}, `step ${count(at)}: ${loss.toPrecision(4)}`))));
}

showTable();
showCards("curves", drawCurves);
