// What only contextual models have: senses and attention.

// Okabe and Ito's, which colour-blind readers can tell apart.
const COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#999"];
const LISTED_USES = 7;

function drawSenses({ groups }) {
  const uses = groups.flat(), colour = (group) => COLOURS[group % COLOURS.length];
  const x = scale(uses.map((use) => use.point[0]), 10, 330), y = scale(uses.map((use) => use.point[1]), 10, 110);
  const dot = ({ point, text }, group) => svg("circle",
    { cx: x(point[0]), cy: y(point[1]), r: 5, fill: colour(group), opacity: 0.8 }, svg("title", {}, text.join("")));
  const line = ({ text: [before, word, after] }, group) => {
    const item = html("li", {}, before, html("b", {}, word), after);
    item.style.borderColor = colour(group);
    return item;
  };
  return [
    svg("svg", { viewBox: "0 0 340 120", role: "img", "aria-label": "The uses of a word" },
      groups.flatMap((members, group) => members.map((use) => dot(use, group)))),
    html("ul", {}, groups.flatMap((members, group) => members.slice(0, LISTED_USES).map((use) => line(use, group)))),
  ];
}

function drawAttention({ tokens, layers, heads, weights, from, to }) {
  const bytes = atob(weights), size = tokens.length, SIDE = 14, MARGIN = 78;
  // A byte holds a weight's square root, which keeps the small ones apart.
  const weight = (head, i, j) => (bytes.charCodeAt((head * size + i) * size + j) / 255) ** 2;
  const all = [...Array(layers * heads).keys()], gridLeft = MARGIN + size * SIDE + 28;
  let head = all.reduce((best, other) => (weight(other, from, to) > weight(best, from, to) ? other : best));
  const [width, height] = [gridLeft + Math.max(heads * 10, 84), MARGIN + Math.max(size * SIDE, layers * 10) + 2];
  const picture = svg("svg", { viewBox: `0 0 ${Math.max(width, 480)} ${height}`, role: "img", "aria-label": "Attention" });
  const caption = html("small", { role: "status" });

  const cell = (x, y, side, value, click) =>
    svg("rect", { class: "cell", x, y, width: side - 1, height: side - 1, "fill-opacity": 0.04 + 0.96 * Math.sqrt(value), click });
  const frame = (x, y, side) => svg("rect", { class: "frame", x: x - 0.5, y: y - 0.5, width: side, height: side });
  const above = (token, x) => // A Chinese character is read upright.
    (token.length > 1 ? `translate(${x + 10},${MARGIN - 4}) rotate(-70)` : `translate(${x + 1},${MARGIN - 4})`);
  const corner = (index) => MARGIN + index * SIDE;
  const square = (index) => [gridLeft + (index % heads) * 10, MARGIN + Math.floor(index / heads) * 10];

  function draw() {
    picture.replaceChildren(
      ...tokens.flatMap((token, i) => [
        svg("text", { x: MARGIN - 4, y: corner(i) + 10, "text-anchor": "end", class: i === from ? "chosen" : null }, token),
        svg("text", { transform: above(token, corner(i)), class: i === to ? "chosen" : null }, token),
        ...tokens.map((_, j) => cell(corner(j), corner(i), SIDE, weight(head, i, j), () => { [from, to] = [i, j]; draw(); }))]),
      frame(corner(to), corner(from), SIDE),
      svg("text", { x: gridLeft, y: MARGIN - 6 }, "layers × heads"),
      ...all.map((other) => cell(...square(other), 10, weight(other, from, to), () => { head = other; draw(); })),
      frame(...square(head), 10));
    caption.textContent = `In layer ${Math.floor(head / heads) + 1}, head ${(head % heads) + 1}, “${tokens[from]}” gives `
      + `${Math.round(100 * weight(head, from, to))}% of its attention to “${tokens[to]}”.`;
  }
  draw();
  return [caption, picture];
}

showCards("senses", drawSenses);
showCards("attention", drawAttention);
